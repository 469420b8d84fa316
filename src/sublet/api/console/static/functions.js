// A tenant's functions.

import { get, path } from "./api.js";
import { openBuilds } from "./builds.js";
import { h } from "./dom.js";
import { bytes, when } from "./format.js";
import { badge, card, empty, heading, live, pager, table } from "./ui.js";

const KINDS = {
  lora: "LoRA adapter",
  delta: "Compressed fine-tune",
  model: "Whole model",
  embedding: "Embedding model",
  classifier: "Classifier",
};
const TASKS = { classify: "classifies", embed: "embeds" };

export function kindOf({ kind, task }) {
  const isDecoder = TASKS[task] && ["lora", "model"].includes(kind);
  return isDecoder ? `${KINDS[kind]} that ${TASKS[task]}` : (KINDS[kind] ?? kind);
}

/** The versions that take a function's calls. */
export function serving({ version, live, split }) {
  if (!split) return live ? version : "None live";
  const shares = Object.entries(split).map(([number, share]) => `${number} (${share}%)`);
  return shares.join(", ");
}

export async function functions(page) {
  const list = await live(page, 2000, async () => {
    const builds = await openBuilds(page); // first, so that one that ends is in either list
    const found = await get("v1/functions", { after: page.query.get("after") });
    return [builds, card(null, found.data.length ? rows(found.data) : none(), pager(page, found))];
  });
  const summary = "Your models. Each goes cold when idle, and costs nothing until it is called.";
  return [
    heading(
      "Functions",
      summary,
      h("a.button", { href: "#/builds" }, "Builds"),
      h("a.button.primary", { href: "#/deploy" }, "Deploy"),
    ),
    list,
  ];
}

function rows(versions) {
  return table(versions, {
    Name: ({ name }) => h("a.name", { href: path`#/functions/${name}` }, name),
    State: ({ state }) => badge(state),
    Kind: kindOf,
    Backbone: ({ backbone }) => h("span.wrap", backbone ?? "–"),
    "#Version": serving,
    "#Size": ({ size_bytes }) => bytes(size_bytes),
    Deployed: ({ created_at }) => when(created_at),
  });
}

function none() {
  return empty(
    "No functions yet",
    "Deploy a LoRA adapter or a full fine-tune. You can call the backbones without one.",
    h("a.button.primary", { href: "#/deploy" }, "Deploy your first"),
    h("a.button", { href: "#/playground" }, "Try a backbone"),
  );
}
