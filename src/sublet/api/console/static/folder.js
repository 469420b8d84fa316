// Choosing a model's folder, and the files in it that serving needs.
// The rules are those of `wanted_paths` in the client's folders.py, and a test keeps the two alike.

import { fill, h } from "./dom.js";
import { bytes, plural } from "./format.js";
import { button } from "./ui.js";

const SETTINGS = new Set(
  `adapter_config.json added_tokens.json chat_template.jinja chat_template.json config.json
  config_sentence_transformers.json generation_config.json model.safetensors.index.json
  modules.json pooling_config.json quant_config.json quantize_config.json sentence_bert_config.json
  special_tokens_map.json tokenizer.json tokenizer.model tokenizer_config.json tool_use.jinja
  vocab.json vocab.txt`.split(/\s+/),
);
const WEIGHTS = /^(adapter_model|adapters|model|(?!consolidated)\w[\w.-]*\d-of-\d+)\.safetensors$/;
const AUTOGPTQ_WEIGHTS = /^gptq_model-\dbit(--?\d+g)?\.safetensors$/;
const ADAPTER_WEIGHTS = /^(adapter_model|adapters)\.safetensors$/;
const ADAPTER_SUBFOLDER = /^([^/]+\/)adapter_config\.json$/;
const PICKLED = /^(?!training_args|optimizer|scheduler|scaler|rng_)[^/]*\.(bin|pth?|ckpt|pkl)$/;
const GRAPH_PART = /^model\.onnx([._]data(_\d{1,4})?)?$/;
const POOLING = /^\d+_Pooling\/config\.json$/;
const MODULE_FILE = /^\d{1,2}_(Dense|LayerNorm|LogitScore)[./](config\.json|model\.safetensors)$/;
const TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja";
const NOTHING_CHOSEN = "Only weights, configs and the tokenizer are sent.";
const SAME_SAVE_MS = 600_000;
const STALE_EXPORT =
  "model.onnx is older than the safetensors, so it may be of an earlier model. Export it again, " +
  "or remove the one that should not be served.";
const NO_WEIGHTS =
  "There are no weights here. Choose the folder that save_pretrained() wrote, which has " +
  ".safetensors files, or one with model.onnx. Of several adapters or checkpoints, choose one. " +
  "Pickles and GGUF are not served.";

/** The paths to send, by the plain name that each gets. None if there are no weights. */
export function wanted(paths) {
  const within = (prefix, isWanted) => {
    const inside = paths.filter((path) => path.startsWith(prefix));
    return inside
      .map((path) => [path.slice(prefix.length), path])
      .filter(([name]) => isWanted(name));
  };
  const settings = within("", (name) => SETTINGS.has(name));
  const weights = within("", (name) => WEIGHTS.test(name));
  const modules = [
    ...within("", (name) => POOLING.test(name)).map(([, path]) => ["pooling_config.json", path]),
    ...within("", (name) => MODULE_FILE.test(name)).map(([, at]) => [at.replace("/", "."), at]),
  ];
  const prefix = ["", "onnx/"].find((prefix) => paths.includes(`${prefix}model.onnx`));
  const embeds =
    paths.includes("modules.json") && !paths.some((path) => ADAPTER_WEIGHTS.test(path));
  if (prefix === undefined || (weights.length && !embeds)) {
    const found = ["", adapterPrefix(paths)].flatMap((prefix) => [
      ...within(prefix, (name) => SETTINGS.has(name) || WEIGHTS.test(name)),
      ...within(prefix, (name) => name === TOOL_TEMPLATE).map(([, at]) => ["tool_use.jinja", at]),
    ]);
    const hasWeights = () => found.some(([name]) => WEIGHTS.test(name));
    const quantised = paths.filter((path) => AUTOGPTQ_WEIGHTS.test(path));
    if (quantised.length === 1 && !hasWeights()) found.push(["model.safetensors", quantised[0]]);
    return Object.fromEntries(hasWeights() ? [...found, ...modules] : []);
  }
  const graph = within(prefix, (name) => SETTINGS.has(name) || GRAPH_PART.test(name));
  return Object.fromEntries([...graph, ...settings, ...weights, ...modules]);
}

/** The subfolder of the one adapter, where the top has no model of its own. */
function adapterPrefix(paths) {
  const isOwn = (path) =>
    path === "adapter_config.json" || WEIGHTS.test(path) || PICKLED.test(path);
  const found = paths.flatMap((path) => path.match(ADAPTER_SUBFOLDER)?.[1] ?? []);
  const isSingle = found.length === 1 && !/^checkpoint-\d+\/$/.test(found[0]);
  return isSingle && !paths.some(isOwn) ? found[0] : "";
}

/** To drop or choose a folder. `onChosen` gets [name, file] pairs, its name, and any problem. */
export function folderPicker(onChosen) {
  const summary = h("p.muted", { role: "status" }, NOTHING_CHOSEN);

  const clear = Object.assign(
    button("Clear", () => take([])),
    { hidden: true },
  );

  function take(entries) {
    const [folder] = entries[0]?.[0].match(/^[^/]+\//) ?? [""];
    const root = entries.every(([path]) => path.startsWith(folder)) ? folder : "";
    const files = new Map(entries.map(([path, file]) => [path.slice(root.length), file]));
    const chosen = Object.entries(wanted([...files.keys()])).map(([name, path]) => [
      name,
      files.get(path),
    ]);
    const size = bytes(chosen.reduce((sum, [, file]) => sum + file.size, 0));
    const names = chosen.map(([name]) => name).join(", ");
    fill(
      summary,
      chosen.length
        ? [h("strong", `${plural(chosen.length, "file")}, ${size}: `), names]
        : NO_WEIGHTS,
    );
    if (!entries.length) fill(summary, NOTHING_CHOSEN);
    const graph = new Map(chosen).get("model.onnx");
    const isNewer = ([path, file]) =>
      WEIGHTS.test(path) && file.lastModified > graph.lastModified + SAME_SAVE_MS;
    const isStale = graph && [...files].some(isNewer);
    if (isStale) fill(summary, STALE_EXPORT);
    const problem = isStale ? STALE_EXPORT : entries.length && !chosen.length ? NO_WEIGHTS : null;
    summary.className = problem ? "mistaken" : "muted";
    clear.hidden = !entries.length;
    onChosen(chosen, root.slice(0, -1), problem);
  }

  function chooser(text, attribute) {
    const onchange = () => {
      take([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = ""; // or choosing the same again would be no change
    };
    const input = h("input", { type: "file", hidden: true, [attribute]: true, onchange });
    return [input, button(text, () => input.click())];
  }

  const choosers = h(
    "div.actions",
    chooser("Choose a folder", "webkitdirectory"),
    chooser("Choose files", "multiple"),
    clear,
  );
  const zone = h("div.drop", h("strong", "Drop the model’s folder here"), choosers, summary);
  zone.ondragover = zone.ondragleave = (event) => {
    event.preventDefault();
    zone.classList.toggle("over", event.type === "dragover");
  };
  zone.ondrop = async (event) => {
    zone.ondragleave(event);
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
    take((await Promise.all(entries.filter(Boolean).map((entry) => walk(entry, 3)))).flat());
  };
  return zone;
}

/** [path, file] for what was dropped, down to `depth` folders. */
async function walk(entry, depth) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
  const [reader, found] = [entry.createReader(), []];
  while (depth) {
    const batch = await new Promise(reader.readEntries.bind(reader));
    if (!batch.length) break;
    for (const child of batch) found.push(...(await walk(child, depth - 1)));
  }
  return found;
}
