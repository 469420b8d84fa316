// A tenant's keys and their budgets.

import * as api from "./api.js";
import { h } from "./dom.js";
import { money, usd, when } from "./format.js";
import { ask, checkbox, input, select, showSecret, USD } from "./forms.js";
import { badge, button, card, empty, table } from "./ui.js";

const SCOPES = {
  infer: "Call models.",
  deploy: "Manage functions and keys.",
  billing: "See usage and invoices, and set budgets.",
};
const DAY_S = 86_400;
const GRACES = [
  ["3600", "In an hour"],
  [String(DAY_S), "In a day"],
  ["0", "At once"],
];
const PERIODS = [
  ["month", "Each month"],
  ["total", "In total"],
];

export async function keys(page) {
  const seesMoney = page.user.scopes.includes("billing");
  const [{ data }, budgets] = await Promise.all([
    api.get(`${page.root}/keys`),
    seesMoney ? api.all(`${page.root}/budgets`, "key_id") : [],
  ]);
  const mayChange = page.tenant?.status !== "deleted";
  const budgetOf = (key) => budgets.find(({ key_id }) => key_id === key.id);
  const rows = table(data, {
    Name: (key) =>
      h("span.name", h("span.wrap", nameOf(key)), isOwn(page, key) && badge("this key")),
    Secret: ({ hint, previous_expires_at: until }) => [
      h("code", `…${hint}`),
      1000 * until > Date.now() && h("small.muted.wrap", "The old one works until ", when(until)),
    ],
    Scopes: ({ scopes, functions }) => [
      scopes.join(", "),
      functions && h("small.muted.wrap", `Only ${functions.join(", ")}`),
    ],
    Expires: ({ expires_at: at }) =>
      at ? (1000 * at < Date.now() ? badge("expired") : when(at)) : "Never",
    ...(seesMoney && { Budget: (key) => spending(budgetOf(key)) }),
    Actions: (key) =>
      mayChange && [
        seesMoney && button("Budget", () => setBudget(page, key, budgetOf(key)), "small"),
        !page.user.isOperator && button("Rotate", () => rotate(page, key), "small"),
        button("Revoke", () => revoke(page, key), "small.danger"),
      ],
  });
  const summary = "Give each application a key of its own, with only the scopes that it needs.";
  return [
    page.heading("Keys", summary, mayChange && button("New key", () => create(page), "primary")),
    card(
      null,
      data.length ? rows : empty("No keys", "Nobody can use this tenant until it has one."),
    ),
  ];
}

const nameOf = (key) => key.name || key.id;
const isOwn = (page, key) => key.id === page.user.key?.id;

function spending(budget) {
  if (!budget) return "None";
  return [
    money(budget.spent),
    ` of ${usd(budget.amount)}`,
    budget.period === "month" && " a month",
  ];
}

function create(page) {
  const { scopes: own, key } = page.user;
  const fields = [
    input("Name", "name", { hint: "For your own records." }),
    h(
      "fieldset.stack",
      h("legend", "Scopes"),
      own.map((scope) =>
        checkbox(scope, scope, { hint: SCOPES[scope], checked: scope === "infer" }),
      ),
    ),
    input("Only these functions", "functions", {
      placeholder: key?.functions?.join(", ") ?? "All",
      hint: "With commas between them. Such a key cannot have the scope billing.",
    }),
    input("Days until it expires", "days", {
      type: "number",
      min: 1,
      placeholder: key?.expires_at ? "When this key does" : "Never",
    }),
  ];
  ask({ title: "New key", fields, verb: "Create" }, async (given) => {
    const scopes = own.filter((scope) => given[scope]);
    if (!scopes.length) throw new Error("Choose at least one scope.");
    const expires_at = given.days && Math.round(Date.now() / 1000 + given.days * DAY_S);
    const made = await api.call("POST", `${page.root}/keys`, {
      name: given.name,
      scopes,
      functions: given.functions?.split(/[\s,]+/).filter(Boolean),
      expires_at,
    });
    showSecret("The new key", made.api_key);
    page.reload();
  });
}

function rotate(page, key) {
  const text = "It gets a new secret, and keeps its scopes, expiry and budget.";
  const fields = select("The old secret stops", "grace_s", GRACES);
  const warning =
    isOwn(page, key) &&
    "You are signed in with this key. If the reply is lost, nobody has the new secret, and once " +
      "the old one stops you will need another key or the operator.";
  const question = { title: `Rotate ${nameOf(key)}?`, text, warning, fields, verb: "Rotate" };
  ask(question, async ({ grace_s }) => {
    const made = await api.call("POST", `${page.root}/keys/${key.id}/rotate`, {
      grace_s: Number(grace_s),
    });
    if (isOwn(page, key)) api.key.set(made.api_key);
    showSecret("The new secret", made.api_key);
    page.reload();
  });
}

function revoke(page, key) {
  const warning = isOwn(page, key) ? " You will be signed out." : "";
  const text = `It stops at once, and its running calls end.${warning}`;
  ask({ title: `Revoke ${nameOf(key)}?`, text, verb: "Revoke", isDangerous: true }, async () => {
    await api.call("DELETE", `${page.root}/keys/${key.id}`);
    page.reload();
  });
}

function setBudget(page, key, budget) {
  const warning = " This is your own key: with a budget, it cannot change budgets or make keys.";
  const text = `Calls with this key are refused past the amount.${isOwn(page, key) ? warning : ""}`;
  const fields = [
    input("Amount in USD", "amount", { ...USD, value: budget?.amount, placeholder: "No budget" }),
    select("Period", "period", PERIODS, { value: budget?.period }),
  ];
  ask({ title: `Budget of ${nameOf(key)}`, text, fields, verb: "Save" }, async (given) => {
    const url = `${page.root}/budgets/${key.id}`;
    if (given.amount) await api.call("PUT", url, given);
    else if (budget) await api.call("DELETE", url);
    page.reload();
  });
}
