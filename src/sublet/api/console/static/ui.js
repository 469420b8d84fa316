// The parts that views are made of.

import { fill, h, patch } from "./dom.js";

const TOAST_MS = 6000;
const TONES = {
  good: ["warm", "live", "active", "up", "ready", "completed", "ok"],
  warn: ["loading", "draining", "suspended", "building", "in_progress", "refused", "low"],
  bad: ["down", "expired", "failed", "lost", "deleted"],
};

export function heading(title, summary, ...actions) {
  const text = h("div", h("h1", title), summary && h("p.muted", summary));
  return h("header.heading", text, h("div.actions", actions));
}

export function card(title, ...content) {
  return h(
    "section.card",
    title && h("header", typeof title === "string" ? h("h2", title) : title),
    content,
  );
}

export function back(text, href) {
  return h("a.back", { href }, `← ${text}`);
}

export function badge(state) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
  return h(`span.badge.${tone}`, state.replaceAll("_", " "));
}

/** Large figures. Each is [label, value, note]. */
export function tiles(...figures) {
  const tile = ([label, value, note]) =>
    h("div", h("dt", label), h("dd", value), note && h("dd.muted", note));
  return h("dl.tiles", figures.filter(Boolean).map(tile));
}

/** Small figures, by label. Those that are null are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value !== null);
  return h(
    "dl.facts",
    known.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

/** `columns` has a function of the row for each label. A label that starts with # is of numbers. */
export function table(rows, columns) {
  const cell = (tag, label, content) => {
    const kind = label === "Actions" ? "buttons" : label.startsWith("#") ? "number" : "";
    return h(`${tag}.${kind}`, { "data-label": label.replace("#", "") }, content);
  };
  const head = (label) => cell("th", label, h("span", label.replace("#", "")));
  const line = (row) => Object.entries(columns).map(([label, of]) => cell("td", label, of(row)));
  const body = h(
    "tbody",
    rows.map((row) => h("tr", line(row))),
  );
  const labels = Object.keys(columns);
  // The style sheet folds it by this. A column of long amounts counts for more, as none may break.
  const chars = (row, index) => row.cells[index].querySelector(".money")?.textContent.length ?? 0;
  const width = (index) => Math.max(1, ...[...body.rows].map((row) => chars(row, index) / 12));
  const total = labels.reduce((sum, _, index) => sum + width(index), 0);
  const style = `--columns: ${Math.max(total, 5).toFixed(1)}`;
  return h("div.scroll", { style }, h("table", h("thead", h("tr", labels.map(head))), body));
}

/** The page's own address, with some of its query changed. */
export function link(page, changes) {
  const pairs = Object.entries({ ...Object.fromEntries(page.query), ...changes });
  const query = new URLSearchParams(pairs.filter(([, value]) => value));
  return query.size ? `${page.href}?${query}` : page.href;
}

/** Links that each set `name` in the page's query. `choices` has the text for each value. */
export function segments(page, label, name, choices, chosen) {
  const choice = ([value, text]) =>
    h(
      "a",
      { href: link(page, { [name]: value, after: null }), "aria-current": value === chosen },
      text,
    );
  return h("nav.segments", { "aria-label": label }, Object.entries(choices).map(choice));
}

/** Links to the first page and the next of a list. `cursor` names the field that `after` takes. */
export function pager(page, list, cursor = "name") {
  const isFirst = !page.query.get("after");
  if (isFirst && !list.has_more) return null;
  const next = link(page, { after: list.data.at(-1)?.[cursor] });
  return h(
    "footer.actions",
    !isFirst && h("a.button", { href: link(page, { after: null }) }, "First page"),
    list.has_more && h("a.button", { href: next }, "Next page"),
  );
}

export function empty(title, text, ...actions) {
  return h("div.empty", h("h2", title), h("p.muted", text), h("div.actions", actions));
}

export function problem(error) {
  return h("p.notice.bad", { role: "alert" }, error.message);
}

/** One whose `tone` is "bad" stays until it is clicked away. */
export function toast(text, tone = "") {
  const note = h(`p.${tone}`, { onclick: () => note.remove() }, text);
  document.getElementById("toasts").append(note);
  if (!tone) setTimeout(() => note.remove(), TOAST_MS);
}

/** `kind` is a class or several, such as "primary" or "small.danger". */
export function button(text, action, kind = "") {
  const onclick = async (event) => {
    try {
      await action(event);
    } catch (error) {
      toast(error.message);
    }
  };
  return h(`button.${kind}`, { type: "button", onclick }, text);
}

export function copyable(text) {
  async function copy({ target }) {
    getSelection().selectAllChildren(target.previousSibling);
    // Over plain HTTP, browsers offer only the older command.
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else document.execCommand("copy");
    target.textContent = "Copied";
  }
  return h("div.copyable", h("pre", text), button("Copy", copy, "small"));
}

/**
 * What `draw` gives now, and anew after each pause for as long as the page is open and seen.
 * A later failure is shown above the last success.
 */
export async function live(page, pauseMs, draw) {
  const [failure, content] = [h("div.stack"), h("div.stack", await draw())];
  async function refresh() {
    if (page.signal.aborted) return;
    try {
      if (!document.hidden) patch(content, await draw());
      fill(failure);
    } catch (error) {
      patch(failure, problem({ message: `${error.message} What is below may be out of date.` }));
    }
    setTimeout(refresh, pauseMs);
  }
  setTimeout(refresh, pauseMs);
  return [failure, content];
}
