// The last week's builds: a tenant's functions', or the operator's backbones'.

import { call, get } from "./api.js";
import { h } from "./dom.js";
import { percent, when } from "./format.js";
import { ask } from "./forms.js";
import { back, badge, button, card, empty, heading, live, pager, table } from "./ui.js";

const NEWS_S = 86_400;

const isRunning = ({ status }) => status === "queued" || status === "building";
const stateOf = ({ status, error }) => (error?.code === "cancelled" ? "cancelled" : status);

export async function builds(page) {
  const list = await live(page, 1000, async () => {
    const found = await get(`${page.root}/builds`, { after: page.query.get("after") });
    const none = empty("No builds", "Each shows here for a week.");
    return card(null, found.data.length ? rows(found.data) : none, pager(page, found, "id"));
  });
  const parent = page.user.isOperator ? "Backbones" : "Functions";
  return [back(parent, `#/${parent.toLowerCase()}`), heading("Builds", "Newest first."), list];
}

/** A card of those that run, and those that failed today and were not tried again. */
export async function openBuilds(page, name) {
  const { data } = await get(`${page.root}/builds`);
  const isNews = (build) =>
    stateOf(build) === "failed" &&
    build.created_at > Date.now() / 1000 - NEWS_S &&
    build === data.find((other) => other.name === build.name);
  const open = data.filter((build) => isRunning(build) || isNews(build));
  const shown = open.filter((build) => !name || build.name === name);
  return h("div.stack", shown.length > 0 && card("Builds", rows(shown)));
}

export function cancelButton(build) {
  const text = "What is live stays so.";
  const question = { title: `Cancel the build of ${build.name}?`, text, isDangerous: true };
  const submit = () => call("POST", `.${build.status_url}/cancel`);
  return button(
    "Cancel",
    () => ask({ ...question, verb: "Stop the build" }, submit),
    "small.danger",
  );
}

function rows(found) {
  return table(found, {
    Name: ({ name }) => h("span.name", name),
    Status: (build) => badge(stateOf(build)),
    Details: details,
    Started: ({ created_at }) => when(created_at),
    Actions: (build) => isRunning(build) && cancelButton(build),
  });
}

function details(build) {
  const { stage, progress, error, version, unchanged } = build;
  if (error) return h(`span.wrap.${stateOf(build) === "failed" ? "mistaken" : ""}`, error.message);
  if (!isRunning(build)) return version && `Version ${version}${unchanged ? ", unchanged" : ""}`;
  return [
    stage ? `${stage}, ${percent(progress)}` : "Waiting",
    h("progress", { value: progress || null, "aria-label": stage ?? "waiting" }),
  ];
}
