// Deploys the next version of a function.

import { all, get, path } from "./api.js";
import { buildForm } from "./build.js";
import { fill, h } from "./dom.js";
import { bytes } from "./format.js";
import { ask, checkbox, input, select } from "./forms.js";
import { report } from "./function.js";
import { kindOf } from "./functions.js";
import { back, card, empty, heading } from "./ui.js";

const BACKBONE_HINT = "An adapter finds its own. Name one to compress a full fine-tune against it.";
const PRESETS = [["", "Default (balanced)"], "quality", "balanced", "smallest", "none"];
const POOLINGS = [["", "The model’s own"], "mean", "cls", "last", "max"];
const NORMALIZE = [
  ["", "As the model does"],
  ["true", "Yes"],
  ["false", "No"],
];
const SLO_TIMES = {
  ttft_ms: "first token",
  tbt_ms: "each next token",
  deadline_ms: "whole answer",
};
const SLO = [...Object.keys(SLO_TIMES), "strict"];
const PROBLEM_TYPES = [
  ["", "The model’s own"],
  ["single_label_classification", "One label (softmax)"],
  ["multi_label_classification", "Several labels (sigmoid)"],
  ["regression", "Raw scores"],
];
const CARRIED = [
  ...["compression", "max_kl", "keep_alive_s", "isolated"],
  ...["pooling", "normalize", "problem_type", "truncate_prompt_tokens"],
];
const AUTOMATIC = "*"; // which no backbone can be called

/**
 * The form shows the options of the function that it names, but sends only those that were edited.
 * The server carries the others over.
 */
export async function deploy(page) {
  const functions = await all("v1/functions", "name");
  const edited = new Set();
  const note = h("div.stack");
  const whole = buildForm(page, {
    url: "v1/functions",
    verb: "Deploy",
    nameHint: "What calls give as their model. A name that you have gets a new version.",
    fields: [
      await backboneField(page),
      checkbox("Hold it back", "is_held", { hint: "Only calls that name its version reach it." }),
    ],
    approve,
    more: options(),
    adjust: (given) => changes(given, edited),
    result,
  });
  const form = whole.querySelector("form");
  form.querySelector("details").before(note);
  function showLive() {
    const live = functions.find(
      ({ name, live }) => live && name === form.elements.name.value.trim(),
    );
    showOptions(form, live?.options, edited);
    const text = live && `This follows ${live.name}@${live.version}, and keeps its options.`;
    fill(note, live && h("p.muted", `${text} Edit one to change it, or clear it for its default.`));
  }
  form.oninput = ({ target }) => (target.name === "name" ? showLive() : edited.add(target.name));
  showLive();
  const summary = "A LoRA adapter, a full fine-tune, a classifier or an embedding model.";
  return [back("Functions", "#/functions"), heading("Deploy", summary), whole];
}

/** Asks anew, since the function may have been deployed after the form was opened. */
async function approve({ name, is_held }) {
  const found = !is_held && (await all("v1/functions", "name")).find((each) => each.name === name);
  if (!found?.live) return true;
  const text = `All calls to ${name} will go to the new version, as soon as it is built.`;
  const warning = found.split && "Its split will end.";
  return ask({ title: `Replace ${name}@${found.version}?`, text, warning, verb: "Replace" });
}

function showOptions(form, options, edited) {
  const values = { ...options, ...options?.slo };
  for (const name of [...CARRIED, ...SLO].filter((name) => !edited.has(name))) {
    const control = form.elements[name];
    if (control.type === "checkbox") control.checked = Boolean(values[name]);
    else control.value = values[name] ?? "";
  }
  // Not filled in, since choosing a backbone vouches for it, and keeping one does not.
  const { backbone, uncalibrated } = form.elements;
  const kept = options?.backbone ? `${options.backbone}, as now` : "Automatic";
  if (backbone.options) {
    backbone.options[0].text = kept;
    backbone.options[1].hidden = !options?.backbone;
  } else backbone.placeholder = options?.backbone ? `${kept}; or ${AUTOMATIC} for automatic` : kept;
  uncalibrated.parentNode.hidden = !options?.calibration;
}

/** An empty field gives its option the default. */
function changes(given, edited) {
  const { backbone, uncalibrated, is_held, labels, ...rest } = given;
  const isEdited = (name) => edited.has(name);
  const slo = SLO.filter(isEdited).map((name) => [name, given[name] ?? null]);
  return Object.fromEntries([
    ...(is_held ? [["promote", false]] : []),
    ...(labels
      ? [["labels", JSON.stringify(Object.fromEntries(labels.split(",").map(pairOf)))]]
      : []),
    ...(uncalibrated ? [["calibration", ""]] : []),
    ...Object.entries(rest).filter(([name]) => !CARRIED.includes(name) && !SLO.includes(name)),
    ...CARRIED.filter(isEdited).map((name) => [name, given[name] ?? ""]),
    ...(slo.length ? [["slo", JSON.stringify(Object.fromEntries(slo))]] : []),
    ...(backbone ? [["backbone", backbone === AUTOMATIC ? "" : backbone]] : []),
  ]);
}

function pairOf(label) {
  const [name, ...value] = label.split("=");
  return [name.trim(), value.join("=").trim()];
}

/** Only a key that may call models can list them. */
async function backboneField(page) {
  const attributes = { hint: BACKBONE_HINT };
  if (!page.user.scopes.includes("infer")) return input("Backbone", "backbone", attributes);
  const backbones = (await get("v1/models")).data.filter(({ version }) => version === null);
  const choices = ["", [AUTOMATIC, "Automatic"], ...backbones.map(({ id }) => id)];
  return select("Backbone", "backbone", choices, attributes);
}

function options() {
  const number = (label, name, hint, min = 0) =>
    input(label, name, { type: "number", step: "any", min, hint });
  return [
    select("Compression", "compression", PRESETS, {
      hint: "For a full fine-tune with a backbone.",
    }),
    number("Max KL divergence", "max_kl", "Nats a token. Past this, compressing fails."),
    input("Calibration chats", "calibration", {
      type: "file",
      hint: "JSON lines, like the real calls.",
    }),
    checkbox("Do without chats", "uncalibrated", {
      hint: "The live version’s were not kept. Send them again, or tick this.",
    }),
    Object.entries(SLO_TIMES).map(([name, what]) =>
      number(`SLO: ${what}`, name, "In milliseconds.", 1),
    ),
    number("Keep-alive", "keep_alive_s", "Seconds that it stays warm after a call."),
    select("Pooling", "pooling", POOLINGS, { hint: "For an embedding model." }),
    select("Normalise", "normalize", NORMALIZE, { hint: "Its vectors, to length 1." }),
    select("Problem type", "problem_type", PROBLEM_TYPES, { hint: "For a classifier." }),
    input("Cut texts at", "truncate_prompt_tokens", {
      type: "number",
      min: -1,
      hint: "Tokens to classify, rank or embed; -1 for all that fit.",
    }),
    input("Labels", "labels", {
      placeholder: "commit=4f1c, run=7",
      pattern: "[^=,]+=[^,]*(,[^=,]+=[^,]*)*",
      title: "Write each as name=value, with commas between them.",
    }),
    input("Hub token", "hf_token", { type: "password", hint: "For a private source." }),
    checkbox("Strict SLO", "strict", { hint: "Refuse a call that would start late." }),
    checkbox("Isolated", "isolated", { hint: "Run it in a process of its own." }),
    checkbox("Force", "force", { hint: "Even if it has no effect, or breaks this name’s calls." }),
  ];
}

function result(build) {
  const version = `${build.name}@${build.version}`;
  const state = build.live ? "is live" : "is ready, and takes no traffic";
  const done = empty(
    `${version} ${build.unchanged ? "has these files and options already" : state}`,
    `${kindOf(build)}${build.backbone ? ` on ${build.backbone}` : ""}, ${bytes(build.size_bytes)}.`,
    h("a.button.primary", { href: path`#/functions/${build.name}` }, "Open the function"),
    h(
      "a.button",
      { href: path`#/playground?model=${build.live ? build.name : version}` },
      "Try it",
    ),
  );
  return [card(null, done), build.hint && h("p.notice", build.hint), report(build)];
}
