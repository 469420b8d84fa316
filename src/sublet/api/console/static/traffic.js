// A function's versions side by side, and the dividing of its calls among them.

import { call, path } from "./api.js";
import { h } from "./dom.js";
import { count, duration, money, percent } from "./format.js";
import { ask, input } from "./forms.js";
import { button, card, table } from "./ui.js";

const OFFERED_VERSIONS = 8; // the newest, besides those that take traffic

export function traffic(page, url, found, stats) {
  const shareOf = (number) =>
    found.versions.find(({ version }) => version === number)?.traffic_percent;
  const calls = ({ version }) => path`#/calls?model=${`${found.name}@${version}`}`;
  const rows = table(stats, {
    Version: (row) => h("a.name", { href: calls(row) }, `Version ${row.version}`),
    "#Traffic": ({ version }) => `${shareOf(version) ?? 0}%`,
    "#Calls": (row) => count(row.calls),
    "#Refused / failed": (row) => `${count(row.refused)} / ${count(row.failed)}`,
    "#TTFT p50 / p95": (row) => `${duration(row.ttft_p50_ms)} / ${duration(row.ttft_p95_ms)}`,
    "#SLO met": ({ slo_attainment: share }) => (share === null ? "–" : percent(share, 1)),
    "#Cost": ({ cost }) => money(cost),
  });
  const actions = h(
    "div.actions",
    found.split && button("End the split", () => end(page, url, found), "small"),
    found.versions.length > 1 && button("Split traffic", () => split(page, url, found), "small"),
  );
  const none = h("p.muted", `No version is live, so only calls that name one reach ${found.name}.`);
  return card([h("h2", "Traffic in the last 24 hours"), actions], stats.length ? rows : none);
}

function split(page, url, { name, versions }) {
  const offered = versions.filter(
    (row, index) => row.traffic_percent || index >= versions.length - OFFERED_VERSIONS,
  );
  const share = ({ version, traffic_percent: value }) =>
    input(`Version ${version}, in %`, version, { type: "number", min: 0, max: 100, value });
  const text = "The shares add up to 100. Calls with the same user always reach the same version.";
  const fields = h("div.fields", offered.map(share));
  ask({ title: `Split ${name}`, text, fields, verb: "Split" }, async (given) => {
    await call("POST", `${url}/split`, { split: given });
    page.reload();
  });
}

function end(page, url, { name, version }) {
  const text = `All new calls go to version ${version}, the live one.`;
  ask({ title: `End the split of ${name}?`, text, verb: "End it" }, async () => {
    await call("POST", `${url}/promote`, { version });
    page.reload();
  });
}
