// The operator's workers, with their memory and their queues.

import { call, get, path } from "./api.js";
import { colour, legend } from "./chart.js";
import { h } from "./dom.js";
import { bytes, count, percent, plural } from "./format.js";
import { ask } from "./forms.js";
import { badge, button, card, empty, facts, heading, live } from "./ui.js";

export const noWorkers = () =>
  card(null, empty("No workers", "Each shows here once it has started."));

export async function workers(page) {
  const cards = await live(page, 1000, async () => {
    const found = await get("admin/workers");
    const cards = found.data.map((one) => worker(one, found.data));
    return [holding(found), cards.length ? cards : noWorkers()];
  });
  return [heading("Workers", "Each serves one device."), cards];
}

const takesCalls = ({ status }) => status && !status.is_draining;

/** Calls that no worker can run wait in the gateways, and so in no worker's queue. */
export function holding({ data, held_choices: held }) {
  const notes = [
    data.length > 0 && !data.some(takesCalls) && "No worker takes calls.",
    held > 0 && `${plural(held, "call")} held for a worker. They fail if none comes in time.`,
  ].filter(Boolean);
  return h("div.stack", notes.length > 0 && h("p.notice.bad", { role: "status" }, notes.join(" ")));
}

export function title({ name, status }) {
  return h("h2", name, badge(status ? (status.is_draining ? "draining" : "up") : "down"));
}

function worker({ name, status }, all) {
  if (!status) return card(title({ name }), h("p.muted", "It does not answer, and gets no calls."));
  const actions = h(
    "div.actions",
    h("a.button.small", { href: path`#/timeline?worker=${name}` }, "Timeline"),
    drain(
      name,
      status.is_draining,
      all.some((other) => other.name !== name && takesCalls(other)),
    ),
  );
  const { device, isa, threads, kernels, instances, counters } = status;
  const figures = facts({
    Running: count(status.running),
    Waiting: count(status.waiting),
    Load: status.load.toFixed(2),
    "Warm models": count(instances.filter(({ state }) => state === "warm").length),
    Preemptions: count((counters.preemptions ?? 0) + (counters.parked_passes ?? 0)),
    "KV swapped out": bytes(status.swap_bytes),
  });
  const hardware = [
    device,
    isa,
    plural(threads, "thread"),
    kernels.length && `kernels: ${kernels.join(", ")}`,
  ];
  return card(
    [title({ name, status }), actions],
    figures,
    memory(status),
    h("p.muted", hardware.filter(Boolean).join(" · ")),
  );
}

function memory(status) {
  const parts = Object.entries({
    "Models in use": status.resident_bytes - status.preloaded_bytes,
    "Models loaded ahead": status.preloaded_bytes,
    "KV cache": status.kv_bytes,
    "Lent to builds": status.reserved_bytes,
  });
  const used = parts.reduce((sum, [, size]) => sum + size, 0);
  const part = ([, size], index) =>
    h("i", { style: `${colour(index)}; width: ${percent(size / status.memory_bytes, 2)}` });
  return h(
    "div.progress",
    h(
      "div.actions",
      h("strong", "Memory"),
      h("span.muted", `${bytes(used)} of ${bytes(status.memory_bytes)}`),
    ),
    h("div.meter", parts.map(part)),
    legend(parts.map(([label, size], index) => [colour(index), `${label} ${bytes(size)}`])),
  );
}

function drain(name, isDraining, hasOthers) {
  const url = path`admin/workers/${name}/drain`;
  if (isDraining) return button("Stop draining", () => call("DELETE", url), "small");
  const text = "Its running calls go on, and new ones need another worker, even after it restarts.";
  const warning =
    !hasOthers && "No other worker takes calls. New ones will be held, and then fail.";
  const question = { title: `Drain ${name}?`, text, warning, verb: "Drain", isDangerous: true };
  return button("Drain", () => ask(question, () => call("POST", url)), "small");
}
