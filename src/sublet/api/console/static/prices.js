// What a tenant pays, and the operator's price book.

import { all, call, get } from "./api.js";
import { h } from "./dom.js";
import { usd, when } from "./format.js";
import { ask, input, select, USD } from "./forms.js";
import { badge, button, card, empty, heading, table } from "./ui.js";

export const PRICES = { price_input: "Input", price_cached: "Cached", price_output: "Output" };
const SCOPE = ["tenant", "backbone", "tier"];

const COLUMNS = {
  ...Object.fromEntries(
    Object.entries(PRICES).map(([field, label]) => [
      `#${label}`,
      (row) => (row[field] ? usd(row[field]) : "–"),
    ]),
  ),
  "#Multiplier": ({ price_multiplier }) => (price_multiplier ? `×${price_multiplier}` : "–"),
};

export async function prices(page) {
  const rows = table((await get(`${page.root}/prices`)).data, {
    Backbone: ({ backbone }) => h("span.name", backbone ?? "None: whole and embedding models"),
    Tier: ({ tier }) => tier,
    ...COLUMNS,
  });
  const summary =
    "For a million tokens, times the tier’s multiplier. A function has its backbone’s.";
  return [page.heading("Prices", summary), card(null, rows)];
}

const hasBegun = (rule) => rule.effective_at <= Date.now() / 1000;
const setsAnything = (rule) => Boolean(rule.price_input || rule.price_multiplier);

/** The last rule of each scope that has begun. */
export function inForce(rules) {
  const begun = rules.filter(hasBegun).toSorted((a, b) => a.effective_at - b.effective_at);
  return [
    ...new Map(begun.map((rule) => [SCOPE.map((part) => rule[part]).join("/"), rule])).values(),
  ];
}

export async function priceBook(page) {
  const rules = await all("admin/prices", "id");
  const current = inForce(rules).filter(setsAnything);
  const stateOf = (rule) =>
    current.includes(rule) ? "active" : hasBegun(rule) ? "past" : "coming";
  const rows = table(rules.toReversed(), {
    For: (rule) => [
      h("span.name", scopeOf(rule)),
      !setsAnything(rule) && h("small.muted.wrap", "Ends the rule before it"),
    ],
    From: (rule) => [when(rule.effective_at), " ", badge(stateOf(rule))],
    ...COLUMNS,
    Actions: (rule) => [
      stateOf(rule) === "active" && button("End", () => end(page, rule), "small"),
      stateOf(rule) === "coming" && button("Withdraw", () => withdraw(page, rule), "small.danger"),
    ],
  });
  const summary = "The narrowest rule wins: a tenant counts most, then a backbone, then a tier.";
  const none = empty("No rules yet", "Everyone pays each backbone’s own prices.");
  return [
    heading(
      "Price book",
      summary,
      button("New rule", () => add(page), "primary"),
    ),
    card(null, rules.length ? rows : none),
  ];
}

function scopeOf(rule) {
  const parts = SCOPE.filter((part) => rule[part]).map((part) => `${part} ${rule[part]}`);
  return parts.join(", ") || "Everything";
}

async function change(page, ...request) {
  await call(...request);
  page.reload();
}

async function add(page) {
  const names = async (kind) => (await all(`admin/${kind}`, "name")).map(({ name }) => name);
  const any = ["", "All"];
  const fields = h(
    "div.fields",
    select("Tenant", "tenant", [any, ...(await names("tenants"))]),
    select("Backbone", "backbone", [any, ...(await names("backbones"))]),
    select("Tier", "tier", [any, "priority", "default", "flex"]),
    input("From", "effective_at", {
      type: "datetime-local",
      hint: "In your time zone. Empty for now.",
    }),
    Object.entries(PRICES).map(([name, label]) => input(`${label} price`, name, USD)),
    input("Multiplier", "price_multiplier", USD),
  );
  const text = "Prices are in USD for a million tokens. Past charges never change.";
  ask({ title: "New rule", text, fields, verb: "Add" }, (given) => {
    if (!setsAnything(given))
      throw new Error("Give an input and an output price, or a multiplier.");
    const effective_at = given.effective_at && new Date(given.effective_at) / 1000;
    return change(page, "POST", "admin/prices", { ...given, effective_at });
  });
}

function end(page, rule) {
  const { tenant, backbone, tier } = rule;
  const text = "Later calls pay by the next wider rule, or else the backbone’s first prices.";
  ask({ title: `End the rule for ${scopeOf(rule)}?`, text, verb: "End it" }, () =>
    change(page, "POST", "admin/prices", { tenant, backbone, tier }),
  );
}

function withdraw(page, rule) {
  const question = { title: `Withdraw the rule for ${scopeOf(rule)}?`, isDangerous: true };
  ask({ ...question, verb: "Withdraw" }, () => change(page, "DELETE", `admin/prices/${rule.id}`));
}
