// What a tenant has used and spent, by day and by model.

import { all, get } from "./api.js";
import { bars, COLOURS } from "./chart.js";
import { h } from "./dom.js";
import { count, day, money, percent, picousd, short, usd, when } from "./format.js";
import { input, select } from "./forms.js";
import { badge, card, empty, link, problem, segments, table, tiles } from "./ui.js";

const PERIODS_DAYS = [7, 30, 90];
const DAY_MS = 86_400_000;
const MAX_GROUPS = 1000;
const NONE = "(none)";
// What each grouping's rows are called.
const GROUPINGS = {
  model: ({ model }) => model,
  version: ({ model, version }) => (version ? `${model}@${version}` : model),
  key: ({ key_id }) => key_id,
  user: ({ user }) => user ?? NONE,
  hour: ({ hour }) => when(hour),
  metadata: ({ metadata }) => Object.values(metadata)[0] ?? NONE,
};
const TOKENS = {
  Input: (group) => group.input_tokens - group.cached_tokens,
  "Cached input": (group) => group.cached_tokens,
  Output: (group) => group.output_tokens,
};

export async function usage(page) {
  const length = PERIODS_DAYS.find((days) => String(days) === page.query.get("days")) ?? 30;
  const days = Array.from({ length }, (_, index) =>
    day(new Date(Date.now() - (length - 1 - index) * DAY_MS)),
  );
  const period = { start: days[0], end: days.at(-1) };
  const groups = (group_by) => all(`${page.root}/usage/groups`, "cursor", { ...period, group_by });
  const [total, terms, models, daily] = await Promise.all([
    get(`${page.root}/usage`, period),
    get(`${page.root}/terms`),
    groups("model"),
    groups("day,model"),
  ]);
  models.sort((a, b) => Number(picousd(b.cost) - picousd(a.cost)));
  const periods = Object.fromEntries(PERIODS_DAYS.map((days) => [days, `${days} days`]));
  const none = empty("No calls in this period", "Each call shows here as soon as it has ended.");
  return [
    page.heading(
      "Usage",
      "Charges before refunds. Days are UTC’s.",
      segments(page, "Period", "days", periods, String(length)),
    ),
    totals(total, terms),
    models.length
      ? [h("div.panes", charts(days, daily, models)), await breakdown(page, period, models)]
      : card(null, none),
  ];
}

function totals(total, terms) {
  const cached = total.input_tokens
    ? `${percent(total.cached_tokens / total.input_tokens)} cached`
    : null;
  return tiles(
    ["Spent", money(total.cost), `${usd(terms.spent_this_month)} this month`],
    picousd(total.refunded) > 0n && ["Refunded", money(total.refunded), "of those calls"],
    balance(terms),
    ["Requests", count(total.requests)],
    ["Input tokens", count(total.input_tokens), cached],
    ["Output tokens", count(total.output_tokens)],
  );
}

/** A tile. */
export function balance({ balance, monthly_limit: limit, is_low }) {
  const terms = limit === null ? "Prepaid" : `Postpaid, up to ${usd(limit)} a month`;
  return ["Balance", money(balance), [terms, " ", is_low && badge("low")]];
}

function charts(days, daily, models) {
  function series(name, amountOf) {
    const sums = new Map(days.map((date) => [date, 0n]));
    for (const group of daily) sums.set(group.day, sums.get(group.day) + BigInt(amountOf(group)));
    return { name, values: [...sums.values()] };
  }
  const named = models.slice(0, COLOURS - 1).map(({ model }) => model);
  const costIf = (isIn) => (group) => (isIn(group.model) ? picousd(group.cost) : 0);
  const spend = named.map((name) =>
    series(
      name,
      costIf((model) => model === name),
    ),
  );
  if (models.length > named.length)
    spend.push(
      series(
        "All others",
        costIf((model) => !named.includes(model)),
      ),
    );
  const tokens = Object.entries(TOKENS).map(([name, amountOf]) => series(name, amountOf));
  const chart = (title, options) => card(title, bars({ title, days, ...options }));
  return [
    chart("Spend by day", { series: spend, format: usd }),
    chart("Tokens by day", { series: tokens, format: count, tick: short }),
  ];
}

/** The columns that a group of usage and a line of an invoice share. */
export const COUNTS = {
  "#Requests": (row) => count(row.requests),
  "#Input tokens": (row) => count(row.input_tokens),
  "#Of those, cached": (row) => count(row.cached_tokens),
  "#Output tokens": (row) => count(row.output_tokens),
};

async function breakdown(page, period, models) {
  const by = Object.keys(GROUPINGS).find((name) => name === page.query.get("by")) ?? "model";
  const key = page.query.get("metadata");
  const go = ({ target }) => (location.hash = link(page, { [target.name]: target.value.trim() }));
  const choices = h(
    "div.fields",
    select("Group by", "by", Object.keys(GROUPINGS), { value: by, onchange: go }),
    by === "metadata" && input("Metadata key", "metadata", { value: key, onchange: go }),
  );
  if (by === "metadata" && !key) return card(null, choices);
  const query = {
    ...period,
    group_by: by === "metadata" ? `metadata.${key}` : by,
    limit: MAX_GROUPS,
  };
  let found = { data: models };
  try {
    if (by !== "model") found = await get(`${page.root}/usage/groups`, query);
  } catch (error) {
    return card(null, choices, problem(error));
  }
  const rows = table(found.data, {
    [by[0].toUpperCase() + by.slice(1)]: (group) => h("span.name", GROUPINGS[by](group)),
    ...COUNTS,
    "#Refunded": ({ refunded }) => money(refunded),
    "#Cost": ({ cost }) => money(cost),
  });
  const more = `These are the first ${count(MAX_GROUPS)}. The sublet command lists them all.`;
  return card(null, choices, found.has_more && h("p.notice", more), rows);
}
