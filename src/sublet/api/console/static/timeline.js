// Whose tokens ran on each device, live: a lane for each model, with time running to the right.

import { get, path } from "./api.js";
import { colour } from "./chart.js";
import { h, s } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { button, card, empty, heading, live, problem } from "./ui.js";
import { holding, noWorkers, title } from "./workers.js";

const SPANS_S = [5, 30, 120];
const MAX_LANES = 24;
const MAX_PAGES = 5; // at each refresh, so that catching up does not hold back the drawing
const PAGE_EVENTS = 1000;
const WIDTH = 1000; // of a lane's own coordinates
const PREEMPTIONS = { preemption: "lost its memory", parked: "was stopped for a priority call" };

export async function timeline(page) {
  const feeds = new Map();
  const tenants = []; // in the order seen, so that each keeps its colour
  const only = page.query.get("worker");
  let [spanS, isPaused, workers, listed, drawnS] = [SPANS_S[1], false, [], null, 0];

  const cards = await live(page, 500, async () => {
    if (!isPaused) {
      listed = await get("admin/workers");
      workers = listed.data.filter(({ name }) => !only || name === only);
      for (const { name } of workers)
        feeds.set(name, feeds.get(name) ?? { events: [], knownFrom: 0 });
      await Promise.all(
        workers.map(({ name, status }) => status && advance(name, feeds.get(name))),
      );
      drawnS = performance.now() / 1000;
    }
    const draw = (worker) => device(worker, feeds.get(worker.name), drawnS, spanS, tenants);
    return [holding(listed), workers.length ? workers.map(draw) : noWorkers()];
  });

  const spans = SPANS_S.map((seconds) => {
    const choice = button(`${seconds} s`, () => {
      spanS = seconds;
      for (const other of spans) other.ariaPressed = other === choice;
    });
    choice.ariaPressed = seconds === spanS;
    return choice;
  });
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Go live" : "Pause";
  });
  const controls = [h("div.segments", { role: "group", "aria-label": "Span" }, spans), pause];
  return [
    heading(
      "Timeline",
      "Whose tokens ran on each device. Lanes that overlap shared a batch.",
      controls,
    ),
    cards,
  ];
}

/** Adds what has happened since the feed's cursor. One worker's failure leaves the others live. */
async function advance(name, feed) {
  try {
    for (let pages = 0, hasMore = true; hasMore && pages < MAX_PAGES; pages++) {
      const isFirst = !feed.cursor;
      const query = { after: feed.cursor, limit: PAGE_EVENTS };
      const found = await get(path`admin/workers/${name}/timeline`, query);
      const kept = feed.events.filter((event) => endOf(event) > found.now - SPANS_S.at(-1));
      Object.assign(feed, {
        events: [...kept, ...found.data],
        cursor: found.cursor,
        aheadS: found.now - performance.now() / 1000, // the worker's clock, of the page's
        error: null,
      });
      // Before a gap, or before a first page that is full, the device is unknown and not idle.
      const isCut = found.missed || (isFirst && found.data.length === PAGE_EVENTS);
      if (isCut) feed.knownFrom = found.data.length ? endOf(found.data[0]) : found.now;
      hasMore = found.has_more;
    }
  } catch (error) {
    feed.error = error;
  }
}

const endOf = (event) => event.start + event.duration_ms / 1000;

/** Time moves on by the page's clock, so that it does for a worker that has hung. */
function device(worker, feed, nowS, spanS, tenants) {
  const from = nowS + (feed.aheadS ?? 0) - spanS;
  const events = feed.events.filter((event) => endOf(event) > from);
  const place = (time) => Math.max(time - from, 0) / spanS;
  const lanes = lanesOf(events);
  const busiest = lanes
    .toSorted((a, b) => b.input + b.output - a.input - a.output)
    .slice(0, MAX_LANES);
  const rows = lanes
    .filter((lane) => busiest.includes(lane))
    .map((lane) => {
      if (!tenants.includes(lane.tenant)) tenants.push(lane.tenant);
      return row(lane, place, colour(tenants.indexOf(lane.tenant)));
    });
  const isSilent = !worker.status || feed.error;
  const counted = isSilent ? [] : events.filter(({ start }) => start >= feed.knownFrom);
  const work = counted.filter(({ kind }) => kind === "pass" || kind === "parked");
  const busy = work.reduce((sum, event) => sum + place(endOf(event)) - place(event.start), 0);
  const output = lanesOf(counted).reduce((sum, lane) => sum + lane.output, 0);
  const known = Math.max(1 - place(feed.knownFrom), 1 / WIDTH); // the share of the span
  const rate = count(Math.round(output / known / spanS));
  const summary = `${percent(Math.min(busy / known, 1))} busy · ${rate} output tokens/s`;
  const ticks = [5, 4, 3, 2, 1].map((fifths) => h("span", `−${(spanS * fifths) / 5} s`));
  return card(
    [title(worker), h("span.muted", summary)],
    feed.error && problem(feed.error),
    rows.length
      ? [
          h("div.lanes", rows, h("div.axis.muted", ticks, h("span", "now"))),
          key(),
          lanes.length > rows.length &&
            h("p.muted", `${plural(lanes.length - rows.length, "quieter model")} left out.`),
          known < 1 &&
            h("p.muted", `Only the last ${duration(1000 * known * spanS)} are complete.`),
        ]
      : isSilent
        ? empty("No answer", "This worker does not say what it runs.")
        : empty("Idle", `Nothing ran in the last ${spanS} seconds. Calls show here as they run.`),
  );
}

function lanesOf(events) {
  const lanes = new Map();
  for (const event of events) {
    for (const work of event.work) {
      const tenant = work.tenant ?? "(deleted)";
      const model = (work.model ?? "(deleted)") + (work.version ? `@${work.version}` : "");
      const id = `${tenant}/${model}`;
      if (!lanes.has(id))
        lanes.set(id, { tenant, model, input: 0, output: 0, reads: [], writes: [], marks: [] });
      const lane = lanes.get(id);
      lane.input += work.input_tokens;
      lane.output += work.output_tokens;
      if (event.kind !== "pass") lane.marks.push(event);
      if (event.kind === "pass" || event.kind === "parked") {
        (work.input_tokens || event.kind === "parked" ? lane.reads : lane.writes).push(event);
      }
    }
  }
  return [...lanes.keys()].sort().map((id) => lanes.get(id));
}

function row(lane, place, style) {
  // One path for thousands of passes. Each is wide enough to be seen.
  const boxes = (events) =>
    events.map((event) => {
      const [left, right] = [event.start, endOf(event)].map((time) => WIDTH * place(time));
      return `M${left.toFixed(1)} 0H${Math.max(right, left + 1).toFixed(1)}V1H${left.toFixed(1)}z`;
    });
  const passes = s(
    "svg",
    { y: 10, height: 20, viewBox: `0 0 ${WIDTH} 1`, preserveAspectRatio: "none" },
    s("path.reads", { d: boxes(lane.reads).join("") }),
    s("path.writes", { d: boxes(lane.writes).join("") }),
  );
  const colds = lane.marks.filter(({ kind }) => kind === "cold_start").length;
  const preemptions = lane.marks.length - colds;
  const label = `${plural(colds, "cold start")}, ${plural(preemptions, "preemption")}`;
  return h(
    "div.lane",
    h("div", h("strong", lane.model), h("small.muted", lane.tenant)),
    s(
      "svg",
      { style, role: "img", "aria-label": label },
      passes,
      lane.marks.map((event) => mark(event, place)),
    ),
    h(
      "div.number",
      h("span", `${count(lane.output)} out`),
      h("small.muted", `${count(lane.input)} in`),
    ),
  );
}

function mark(event, place) {
  const [start, end] = [event.start, endOf(event)].map((time) => percent(place(time), 2));
  if (event.kind !== "cold_start") {
    return s(
      "svg",
      { x: end },
      s("title", `Preempted: it ${PREEMPTIONS[event.kind]}`),
      preemption(),
    );
  }
  const note = s("title", `Cold start: ${duration(event.duration_ms)} to the first token`);
  return s(
    "g",
    note,
    s("line.cold", { x1: start, x2: end, y1: 5, y2: 5 }),
    s("svg", { x: start }, coldStart()),
  );
}

const coldStart = () => s("path.cold", { d: "M0 0l5 5-5 5-5-5z" });
const preemption = () => s("path.preempted", { d: "M-5 0h10l-5 10z" });

function key() {
  const box = (kind) => s(`path.${kind}`, { d: "M-5 0h10v10h-10z" });
  const entry = ([shape, text]) =>
    h("li", s("svg", { viewBox: "-5 0 10 10", "aria-hidden": true }, shape), text);
  const entries = [
    [box("reads"), "Reading a prompt"],
    [box("writes"), "Generating"],
    [coldStart(), "Cold start"],
    [preemption(), "Preempted"],
  ];
  return h("ul.legend", entries.map(entry));
}
