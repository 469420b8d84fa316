// The Playground's calls to models that generate nothing: each answer is a few lines of figures.

import { request } from "./api.js";

const LABELS_SHOWN = 10;
const DIMENSIONS_SHOWN = 8;

const figure = (value) => value.toFixed(4);

/** Fills `turn` in. */
export async function judge(model, task, { mode, message, tier }, turn, signal) {
  const [query, ...documents] = message.split("\n").filter((line) => line.trim());
  if (mode === "rank" && !documents.length) {
    throw new Error("Write a query on the first line, and a document on each further line.");
  }
  const [url, input, lines] =
    mode === "rank"
      ? ["v1/rerank", { query, documents }, ranking]
      : task === "classify"
        ? ["v1/classify", { input: message }, classes]
        : ["v1/embeddings", { input: message }, vector];
  const sentMs = performance.now();
  const body = { model, ...input, service_tier: tier };
  const response = await request("POST", url, { body, signal });
  const reply = await response.json();
  Object.assign(turn, {
    id: response.headers.get("x-request-id"),
    lowCredit: response.headers.get("x-sublet-low-credit"),
    wholeMs: performance.now() - sentMs,
    text: lines(reply).join("\n"),
    tokens: [reply.usage.prompt_tokens, 0, 0],
    isCold: reply.sublet.cold,
    version: reply.sublet.version,
  });
}

function ranking({ results }) {
  return results.map((one) => `${figure(one.relevance_score)}  ${one.document.text}`);
}

function classes({ data: [{ label, probs }] }) {
  const more = probs.length > LABELS_SHOWN ? ", …" : "";
  return [label, `[${probs.slice(0, LABELS_SHOWN).map(figure).join(", ")}${more}]`];
}

function vector({ data: [{ embedding }] }) {
  const first = embedding.slice(0, DIMENSIONS_SHOWN).map(figure).join(", ");
  return [`${embedding.length} dimensions: [${first}, …]`];
}
