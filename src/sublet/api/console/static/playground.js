// Sends each message to one model or two, and streams their answers side by side.

import { chunks, get, key, memory, path, request } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { count, duration, money } from "./format.js";
import { input, labelled, select, validate, values } from "./forms.js";
import { badge, button, card, empty, heading, problem } from "./ui.js";
import { judge } from "./verdicts.js";

const MODES = [
  ["chat", "Chat"],
  ["completion", "Completion"],
  ["rank", "Rank lines for the first"],
];
const TIERS = ["default", "priority", "flex"];
const SETTINGS = { mode: "chat", tier: "default", temperature: 0, max_tokens: 128 };
const MEMORY = "playground";
const STOPPED = "Stopped. The work so far is charged.";
const SETTLE_TRIES = 20;
const SETTLE_MS = 250;

export async function playground(page) {
  const title = heading(
    "Playground",
    "Real calls, at your prices. Choose a second model to compare the two.",
  );
  const listed = (await get("v1/models")).data.toSorted((a, b) => !a.version - !b.version);
  const asked = [page.query.get("model"), page.query.get("other")]; // either may name a version
  const state = recall(asked);
  const chosen = state.panes.map(({ model }) => model).filter(Boolean);
  const models = [...new Set([...listed.map(({ id }) => id), ...chosen])];
  if (!models.length) {
    return [
      title,
      card(null, empty("No models yet", "Deploy one, or ask the operator to add a backbone.")),
    ];
  }
  const tasks = new Map(listed.map(({ id, task }) => [id, task]));
  const save = () => remember(state);
  const panes = [
    pane("Model", models, tasks, state.panes[0], save),
    pane("Compare with", [["", "Nothing"], ...models], tasks, state.panes[1], save),
  ];
  return [
    title,
    h(
      "div.panes",
      panes.map(({ element }) => element),
    ),
    card(null, composer(page, panes, state, save)),
  ];
}

/** The tab's last conversation, unless the address now asks for other models. */
function recall(asked) {
  const last = memory.get(MEMORY);
  if (last && (!asked[0] || String(asked) === String(last.asked))) return last;
  const panes = asked.map((model) => ({ model, turns: [] }));
  return { asked, panes, settings: last?.settings ?? SETTINGS };
}

function remember(state) {
  try {
    if (key.get()) memory.set(MEMORY, state);
  } catch {
    memory.forget(MEMORY); // it has outgrown the browser's quota
  }
}

function composer(page, panes, state, save) {
  const { mode, tier, temperature, max_tokens, system } = state.settings;
  let running = null;
  const clear = () => panes.forEach((pane) => pane.clear());
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) element.requestSubmit();
  };
  const message = h("textarea", {
    name: "message",
    rows: 2,
    placeholder: "Enter sends. Shift and Enter starts a new line.",
    onkeydown,
  });
  const send = h("button.primary", "Send");
  const stop = button("Stop", () => running.abort());
  stop.hidden = true;
  const settings = h(
    "div.fields.tight",
    select("Mode", "mode", MODES, { value: mode, onchange: clear }),
    select("Tier", "tier", TIERS, { value: tier }),
    input("Temperature", "temperature", {
      type: "number",
      min: 0,
      max: 2,
      step: "any",
      value: temperature,
    }),
    input("Max tokens", "max_tokens", { type: "number", min: 1, value: max_tokens }),
    input("System prompt", "system", { value: system, placeholder: "None" }),
  );
  const element = h(
    "form.stack",
    { novalidate: true, onchange: keepSettings },
    labelled("Message", message),
    h("div.composer", settings, h("div.actions", button("Clear", clear), stop, send)),
  );
  function keepSettings() {
    state.settings = { ...values(element), message: undefined };
    save();
  }
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (!message.value.trim() || !validate(element)) return;
    const given = values(element);
    keepSettings();
    message.value = "";
    message.focus();
    running = new AbortController();
    [send.hidden, stop.hidden] = [true, false];
    const signal = AbortSignal.any([running.signal, page.signal]);
    const answered = await Promise.all(panes.map((pane) => pane.send(given, signal, page.user)));
    if (!answered.includes(true)) message.value ||= given.message;
    running = null;
    [send.hidden, stop.hidden] = [false, true];
  };
  return element;
}

/** One model's conversation. `own` has its model and its turns, as plain data. */
function pane(label, models, tasks, own, save) {
  const log = h("div.log", { role: "log", tabindex: 0, "aria-label": `Answers: ${label}` });
  const field = select(label, "model", models, { value: own.model, onchange: clear });
  const choice = field.querySelector("select");
  own.model = choice.value;

  function draw() {
    const hint = own.model ? "Its answers appear here." : "Choose a model to ask it the same.";
    const turn = (each) => [h("p.question", each.question), h("div.answer", answerOf(each))];
    fill(log, own.turns.length ? own.turns.map(turn) : h("p.placeholder.muted", hint));
  }

  function clear() {
    Object.assign(own, { model: choice.value, turns: [] });
    save();
    draw();
  }

  /** Gives whether anything was answered. */
  async function send(given, signal, user) {
    if (!own.model) return false;
    const earlier = own.turns.filter(({ text }) => text);
    const turn = { question: given.message, thought: "", text: "" };
    own.turns.push(turn);
    draw();
    const answer = log.lastChild;
    let frame;
    const showSoon = () => (frame ??= requestAnimationFrame(show)); // each showing needs a layout
    const show = () => {
      frame = null;
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      patch(answer, answerOf(turn));
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    };
    const sentMs = performance.now();
    [answer.ariaBusy, log.scrollTop] = ["true", log.scrollHeight];
    try {
      const task = tasks.get(own.model) ?? (await get(path`v1/models/${own.model}`)).task;
      if (task !== "generate" || given.mode === "rank") {
        await judge(own.model, task, given, turn, signal);
      } else await stream(own.model, given, earlier, turn, signal, showSoon);
    } catch (error) {
      if (signal.aborted) turn.note = STOPPED;
      else turn.error = error.message;
    }
    answer.ariaBusy = null;
    save();
    show();
    if (turn.id) await settle(turn, user, () => get(path`v1/calls/${turn.id}`));
    else if (signal.aborted) await settle(turn, user, () => unanswered(own, user, sentMs));
    save();
    show();
    return Boolean(turn.text);
  }

  draw();
  return { element: card(field, log), clear, send };
}

/** Fills `turn` in as its answer arrives. */
async function stream(model, given, earlier, turn, signal, show) {
  const { mode, system, message, tier, temperature, max_tokens } = given;
  const said = (role, content) => ({ role, content });
  const messages = [
    ...(system ? [said("system", system)] : []),
    ...earlier.flatMap(({ question, text }) => [said("user", question), said("assistant", text)]),
    said("user", message),
  ];
  const [url, input] =
    mode === "chat"
      ? ["v1/chat/completions", { messages }]
      : ["v1/completions", { prompt: system ? `${system}\n\n${message}` : message }];
  const options = {
    service_tier: tier,
    temperature,
    max_tokens,
    stream_options: { include_usage: true },
  };
  const sentMs = performance.now();
  const response = await request("POST", url, {
    body: { model, ...input, ...options, stream: true },
    signal,
  });
  turn.id = response.headers.get("x-request-id");
  turn.lowCredit = response.headers.get("x-sublet-low-credit");
  for await (const { choices, usage, sublet } of chunks(response)) {
    const [choice] = choices;
    if (choice) {
      turn.lastMs = performance.now() - sentMs;
      turn.firstMs ??= turn.lastMs; // a stream begins with its first token
      turn.thought += choice.delta?.reasoning_content ?? "";
      turn.text += choice.delta?.content ?? choice.text ?? "";
    }
    if (usage) {
      turn.tokens = [
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
        usage.completion_tokens,
      ];
    }
    turn.isCold ||= sublet?.cold;
    turn.version ??= sublet?.version;
    show();
  }
}

/** Adds the charge, which for a stopped answer comes a moment later. */
async function settle(turn, user, find) {
  if (user.scopes.every((scope) => scope === "infer")) {
    turn.isCostHidden = true;
    return;
  }
  for (let tries = 0; tries < SETTLE_TRIES && key.get(); tries++) {
    const call = await find().catch(() => null);
    if (call && call.outcome !== "running") {
      [turn.id, turn.cost] = [call.id, call.cost];
      if (call.input_tokens)
        turn.tokens = [call.input_tokens, call.cached_tokens, call.output_tokens];
      return;
    }
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  }
}

/** A call that was stopped before any reply has told no id. Unless one alone fits, none is taken. */
async function unanswered({ model, turns }, user, sentMs) {
  const query = { model, key: user.key.id, status: 499, limit: 2 };
  const response = await request("GET", "v1/calls", { query });
  const serverMs = Date.parse(response.headers.get("date")); // this machine's clock may be wrong
  const since = (serverMs - (performance.now() - sentMs)) / 1000;
  const isNew = (call) => call.created_at >= since && !turns.some(({ id }) => id === call.id);
  const found = (await response.json()).data.filter(isNew);
  return found.length === 1 ? found[0] : null;
}

function answerOf(turn) {
  const text = h("p", h("span.thought", turn.thought), h("span", turn.text));
  return [text, h("div.measures", measures(turn), turn.error && problem({ message: turn.error }))];
}

function measures({
  firstMs,
  lastMs,
  wholeMs,
  tokens,
  version,
  cost,
  isCostHidden,
  isCold,
  lowCredit,
  note,
}) {
  const measure = (label, value) => h("span", `${label} `, h("strong", value));
  const [input, cached, output] = tokens ?? [];
  return [
    version && measure("Version", version),
    firstMs && measure("TTFT", duration(firstMs)),
    wholeMs && measure("Time", duration(wholeMs)),
    output > 1 &&
      lastMs > firstMs &&
      !note &&
      measure("Speed", `${((1000 * (output - 1)) / (lastMs - firstMs)).toFixed(0)} tokens/s`),
    tokens &&
      measure("Tokens", `${count(input)} in (${count(cached)} cached), ${count(output)} out`),
    cost && measure("Cost", money(cost)),
    isCostHidden && measure("Cost", "needs the scope “billing”"),
    isCold && badge("cold start"),
    lowCredit && measure("Low credit:", money(lowCredit)),
    note && h("span", note),
  ];
}
