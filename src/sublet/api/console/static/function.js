// One function: its live version, its compression report, and all its versions.

import { call, get, path } from "./api.js";
import { openBuilds } from "./builds.js";
import { h } from "./dom.js";
import { bytes, count, duration, percent, when } from "./format.js";
import { ask, input } from "./forms.js";
import { kindOf, serving } from "./functions.js";
import { traffic } from "./traffic.js";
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

const STATS_EVERY_MS = 10_000;
const DIGEST_CHARS = 8;

export async function oneFunction(page, name) {
  const url = path`v1/functions/${name}`;
  let stats = await get(`${url}/stats`);
  let statsMs = performance.now();
  return live(page, 2000, async () => {
    if (performance.now() - statsMs > STATS_EVERY_MS) {
      [stats, statsMs] = [await get(`${url}/stats`), performance.now()];
    }
    const builds = await openBuilds(page, name);
    const found = await get(url);
    const asked = found.versions.find(
      ({ version }) => String(version) === page.query.get("report"),
    );
    const callable = found.live ? name : `${name}@${found.version}`;
    return [
      back("Functions", "#/functions"),
      heading(
        [name, badge(found.state)],
        null,
        button("Delete", () => remove(url, name), "danger"),
        h("a.button", { href: path`#/playground?model=${callable}` }, "Try it"),
        h("a.button.primary", { href: path`#/deploy?name=${name}` }, "Deploy a new version"),
      ),
      builds,
      card(null, details(found)),
      found.hint && h("p.notice", found.hint),
      report(asked ?? found),
      traffic(page, url, found, stats.data),
      card([h("h2", "Versions"), keeping(page, url, found)], versions(page, url, found)),
      card("Call it", copyable(example(page.user.base_url, found))),
    ];
  });
}

const abridged = (id) => id.replace(/(?<=^key_).+(?=.{6})/, "…");

function details(live) {
  const limit = (ms, what) => ms && `${what} in ${duration(ms)}`;
  const { ttft_ms, tbt_ms, deadline_ms, strict } = live.slo;
  const slo = [
    limit(ttft_ms, "first token"),
    limit(tbt_ms, "each next"),
    limit(deadline_ms, "all"),
  ];
  return facts({
    "Live version": serving(live),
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
    const text = `All new calls go to version ${version} at once. Running calls finish as they are.`;
    const isBack = found.live && version < found.version;
    const verb = isBack ? "Roll back" : "Make live";
    const question = { title: `Make ${name}@${version} live?`, text, verb };
    const submit = () => change("POST", `${url}/${isBack ? "rollback" : "promote"}`, { version });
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
      Kind: (row) => [kindOf(row), h("small.muted.wrap", bytes(row.size_bytes))],
      Source: ({ source, digest, labels, hint, version }) => [
        h("span.wrap", source ?? "Upload"),
        h("small.muted.wrap", { title: digest }, `sha256 ${digest.slice(0, DIGEST_CHARS)}`),
        Object.entries(labels).map((pair) => h("small.wrap", pair.join("="))),
        version !== found.version && hint && h("small.muted.wrap", hint),
      ],
      Deployed: ({ created_at, deployed_by }) => [
        when(created_at),
        deployed_by && h("small.muted.wrap", { title: deployed_by }, `by ${abridged(deployed_by)}`),
      ],
      Actions: (row) => [
        found.live &&
          !row.live && [
            h("a.button.small", { href: compare(row.version) }, "Compare"),
            row.report &&
              h("a.button.small", { href: `${page.href}?report=${row.version}` }, "Report"),
          ],
        row.traffic_percent < 100 && makeLive(row.version),
        !row.live && !row.traffic_percent && removeVersion(row.version),
      ],
    },
  );
}

function keeping(page, url, { name, keep_versions: value }) {
  const text = "Older ones are deleted, now and after each deploy, unless they take traffic.";
  const fields = () =>
    input("Versions to keep", "keep_versions", {
      type: "number",
      min: 1,
      value,
      placeholder: "All",
    });
  const submit = async ({ keep_versions = null }) => {
    await call("PATCH", url, { keep_versions });
    page.reload();
  };
  const open = () =>
    ask({ title: `Old versions of ${name}`, text, fields: fields(), verb: "Save" }, submit);
  return button(value ? `Keeping the newest ${value}` : "Keeping all", open, "small");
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
  const [route, input] = {
    generate: ["chat/completions", { messages: [{ role: "user", content: "Hello" }] }],
    embed: ["embeddings", { input: "Hello" }],
    classify: ["classify", { input: "Hello" }],
  }[found.task];
  return [
    `curl ${baseUrl}/${route}`,
    `-H "Authorization: Bearer $SUBLET_API_KEY" -H "Content-Type: application/json"`,
    `-d '${JSON.stringify({ model: found.name, ...input })}'`,
  ].join(" \\\n  ");
}
