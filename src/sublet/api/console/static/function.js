// One function: its live version, its compression report, and all its versions.

import { call, get, path } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, duration, percent, when } from "./format.js";
import { ask } from "./forms.js";
import { kindOf } from "./functions.js";
import {
  back,
  badge,
  button,
  card,
  copyable,
  facts,
  heading,
  live,
  table,
  tiles,
  toast,
} from "./ui.js";

export async function oneFunction(page, name) {
  const url = path`v1/functions/${name}`;
  return live(page, 2000, async () => {
    const found = await get(url);
    const asked = found.versions.find(
      ({ version }) => String(version) === page.query.get("report"),
    );
    return [
      back("Functions", "#/functions"),
      heading(
        [name, badge(found.state)],
        null,
        button("Delete", () => remove(url, name), "danger"),
        canAnswer(found) && h("a.button", { href: path`#/playground?model=${name}` }, "Try it"),
        h("a.button.primary", { href: path`#/deploy?name=${name}` }, "Deploy a new version"),
      ),
      card(null, details(found)),
      found.hint && h("p.notice", found.hint),
      report(asked ?? found),
      card("Versions", versions(page, url, found)),
      card("Call it", copyable(example(page.user.base_url, found))),
    ];
  });
}

const canAnswer = ({ kind }) => kind !== "embedding";

function details(live) {
  const limit = (ms, what) => ms && `${what} in ${duration(ms)}`;
  const { ttft_ms, tbt_ms, deadline_ms, strict } = live.slo;
  const slo = [
    limit(ttft_ms, "first token"),
    limit(tbt_ms, "each next"),
    limit(deadline_ms, "all"),
  ];
  return facts({
    "Live version": live.version,
    Kind: kindOf(live),
    Backbone: live.backbone,
    Context: `${count(live.context_tokens)} tokens`,
    "Keep-alive": `${count(live.keep_alive_s)} s`,
    Process: live.isolated ? "Its own" : "Shared",
    SLO: [...slo, strict && "strict"].filter(Boolean).join(", ") || "Default",
  });
}

/** Only a compressed fine-tune has one. */
export function report({ version, report }) {
  if (!report) return null;
  const figures = tiles(
    [
      "Smaller by",
      `${report.ratio.toFixed(1)}×`,
      `${bytes(report.original_bytes)} to ${bytes(report.size_bytes)}`,
    ],
    ["Same likeliest token", percent(report.top1_agreement, 1), "of positions"],
    ["KL divergence", report.kl.toFixed(4), "nats a token"],
  );
  const text = report.calibration === "file" ? "your chats" : "text that it generated";
  const method =
    `Measured against the uncompressed fine-tune on ${count(report.held_out_tokens)} held-out ` +
    `tokens. Preset “${report.preset}”, calibrated on ` +
    `${count(report.calibration_tokens)} tokens of ${text}.`;
  return card(`Compression report of version ${version}`, figures, h("p.muted", method));
}

function versions(page, url, found) {
  const { name } = found;
  async function change(...request) {
    await call(...request);
    page.reload();
  }
  function makeLive(version) {
    const text = `New calls go to version ${version} at once. Running calls finish as they are.`;
    const verb = version < found.version ? "Roll back" : "Make live";
    const question = { title: `Make ${name}@${version} live?`, text, verb };
    const submit = () => change("POST", `${url}/rollback`, { version });
    return button(verb, () => ask(question, submit), "small");
  }
  function removeVersion(version) {
    const text = "Its weights are removed. This cannot be undone.";
    const question = {
      title: `Delete ${name}@${version}?`,
      text,
      verb: "Delete",
      isDangerous: true,
    };
    const submit = () => change("DELETE", `${url}/versions/${version}`);
    return button("Delete", () => ask(question, submit), "small.danger");
  }
  const compare = (version) => path`#/playground?model=${name}&other=${name}@${version}`;
  return table(
    found.versions.toSorted((a, b) => b.version - a.version),
    {
      Version: (row) => h("span.name", `${name}@${row.version}`, row.live && badge("live")),
      State: ({ state }) => badge(state),
      Kind: kindOf,
      Source: ({ source, hint, live }) => [
        h("span.wrap", source ?? "Upload"),
        !live && hint && h("small.muted.wrap", hint),
      ],
      "#Size": ({ size_bytes }) => bytes(size_bytes),
      Deployed: ({ created_at }) => when(created_at),
      Actions: (row) =>
        !row.live && [
          canAnswer(row) && h("a.button.small", { href: compare(row.version) }, "Compare"),
          row.report &&
            h("a.button.small", { href: `${page.href}?report=${row.version}` }, "Report"),
          makeLive(row.version),
          removeVersion(row.version),
        ],
    },
  );
}

function remove(url, name) {
  const text = "Every version is removed, and new calls get 404. This cannot be undone.";
  ask({ title: `Delete ${name}?`, text, verb: "Delete", isDangerous: true }, async () => {
    await call("DELETE", url);
    location.hash = "#/functions";
    toast(`Deleted ${name}.`);
  });
}

function example(baseUrl, found) {
  const [route, input] = canAnswer(found)
    ? ["chat/completions", { messages: [{ role: "user", content: "Hello" }] }]
    : ["embeddings", { input: "Hello" }];
  return [
    `curl ${baseUrl}/${route}`,
    `-H "Authorization: Bearer $SUBLET_API_KEY" -H "Content-Type: application/json"`,
    `-d '${JSON.stringify({ model: found.name, ...input })}'`,
  ].join(" \\\n  ");
}
