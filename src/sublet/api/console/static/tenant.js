// One tenant, as the operator sees it: its money, its limits and its status.

import { call, get, path } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, money, picousd, usd } from "./format.js";
import { ask, changed, input, select, USD } from "./forms.js";
import { transfer, transfers } from "./transfers.js";
import { balance } from "./usage.js";
import { back, badge, button, card, facts, heading, tiles, toast } from "./ui.js";

const TABS = {
  Overview: "",
  Usage: "/usage",
  Invoices: "/invoices",
  Prices: "/prices",
  Keys: "/keys",
};
const GIB = 2 ** 30;
// By field: its label, its least value, its step, and whether it may be empty, for no limit.
const LIMITS = {
  weight: ["Weight", 0.001, "any"],
  max_requests_per_minute: ["Requests a minute", 1, 1],
  max_tokens_per_minute: ["Tokens a minute", 1, 1],
  max_concurrency: ["Calls at once", 1, 1],
  max_functions: ["Functions", 0, 1],
  max_keep_alive_s: ["Keep-alive in seconds", 0, "any"],
  max_storage_bytes: ["Storage in GiB", 0, "any"],
  max_resident_bytes: ["Memory in GiB", 0, "any", true],
  max_isolated: ["Isolated instances", 0, 1, true],
};
const unitOf = (field) => (field.endsWith("_bytes") ? GIB : 1);

/** Shows a view for the tenant in the route. The operator has a tenant's routes under its name. */
export function ofTenant(view) {
  return async (page, name, ...parameters) => {
    const [root, home] = [path`admin/tenants/${name}`, path`#/tenants/${name}`];
    const found = await get(root);
    const isDeleted = found.status === "deleted";
    const tab = ([text, end]) => {
      const isOpen = end ? page.href.startsWith(home + end) : page.href === home;
      return h("a", { href: home + end, "aria-current": isOpen }, text);
    };
    const tabs = h("nav.tabs", { "aria-label": "Tenant" }, Object.entries(TABS).map(tab));
    const subheading = (title, summary, ...actions) =>
      h(
        "header.heading",
        h("div", h("h2", title), h("p.muted", summary)),
        h("div.actions", actions),
      );
    return [
      back("Tenants", isDeleted ? "#/tenants?show=deleted" : "#/tenants"),
      heading([name, badge(found.status)], isDeleted ? null : found.base_url),
      isDeleted &&
        h("p.notice", "This tenant was deleted. Its ledger and invoices are kept, to be read."),
      tabs,
      await view({ ...page, root, home, heading: subheading, tenant: found }, ...parameters),
    ];
  };
}

export async function tenant(page) {
  const found = page.tenant;
  const terms = await get(`${page.root}/terms`);
  const shown = (field) =>
    found[field] === null ? "No limit" : count(found[field] / unitOf(field));
  const limits = Object.entries(LIMITS).map(([field, [label]]) => [label, shown(field)]);
  const figures = [balance(terms), ["Spent this month", money(terms.spent_this_month)]];
  if (found.status === "deleted") return [tiles(...figures), await transfers(page)];
  return [
    tiles(...figures, [
      "Storage",
      bytes(found.storage_bytes),
      `of ${bytes(found.max_storage_bytes)}`,
    ]),
    h(
      "div.actions",
      button("Add credit", () => addCredit(page), "primary"),
      button("Change terms", () => setTerms(page, terms)),
      h("a.button", { href: path`#/calls?tenant=${found.name}` }, "Its calls"),
      h("a.button", { href: path`#/audit?tenant=${found.name}` }, "Its audit log"),
      found.status === "suspended"
        ? button("Resume", () => change(page, "POST", "/resume"))
        : button("Suspend", () => suspend(page)),
      button("Delete", () => remove(page), "danger"),
    ),
    card(
      [h("h2", "Limits"), button("Edit limits", () => editLimits(page), "small")],
      facts({
        "Highest tier": found.max_tier,
        ...Object.fromEntries(limits),
        "S3 sources": found.s3_prefix,
      }),
    ),
    await transfers(page),
  ];
}

async function change(page, method, end, body) {
  await call(method, page.root + end, body);
  page.reload();
}

function addCredit(page) {
  return transfer(page, page.root, "credits", {
    title: `Add credit to ${page.tenant.name}`,
    verb: "Add",
  });
}

function setTerms(page, terms) {
  const before = { monthly_limit: terms.monthly_limit, low_credit: terms.own_low_credit };
  const fields = [
    input("Monthly limit in USD", "monthly_limit", {
      ...USD,
      value: before.monthly_limit,
      hint: "With a limit, the tenant is postpaid. Leave it empty for prepaid.",
    }),
    input("Low credit in USD", "low_credit", {
      ...USD,
      value: before.low_credit,
      hint: "With less left, it is warned. Leave it empty for the server’s setting.",
    }),
  ];
  ask({ title: `Terms of ${page.tenant.name}`, fields, verb: "Save" }, (given) => {
    const changes = changed({ monthly_limit: null, low_credit: null, ...given }, before);
    return Object.keys(changes).length && change(page, "PUT", "/terms", changes);
  });
}

function editLimits(page) {
  const found = page.tenant;
  const number = ([field, [label, min, step, isOptional]]) => {
    const value = found[field] === null ? null : found[field] / unitOf(field);
    return input(label, field, {
      type: "number",
      min,
      step,
      value,
      required: !isOptional,
      placeholder: isOptional && "No limit",
    });
  };
  const tier = select("Highest tier", "max_tier", ["priority", "default", "flex"], {
    value: found.max_tier,
  });
  const fields = h("div.fields", tier, Object.entries(LIMITS).map(number));
  ask({ title: `Limits of ${found.name}`, fields, verb: "Save" }, (given) => {
    const read = (field) => {
      if (!(field in given)) return null;
      return unitOf(field) === GIB ? Math.round(given[field] * GIB) : given[field];
    };
    const all = ["max_tier", ...Object.keys(LIMITS)].map((field) => [field, read(field)]);
    return change(page, "PATCH", "", changed(Object.fromEntries(all), found));
  });
}

function suspend(page) {
  const text =
    "Its keys are refused and its running calls end, until you resume it. Nothing is lost.";
  ask({ title: `Suspend ${page.tenant.name}?`, text, verb: "Suspend", isDangerous: true }, () =>
    change(page, "POST", "/suspend"),
  );
}

async function remove(page) {
  const { name, balance } = await get(page.root);
  const left = picousd(balance);
  const warning =
    left < 0n ? `It owes ${usd(-left)}.` : left > 0n && `It has ${usd(left)} of credit left.`;
  const text = "Its functions, files and keys are removed for good. Its ledger and invoices stay.";
  const fields = input(`Type ${name} to confirm`, "name", { required: true });
  ask(
    { title: `Delete ${name}?`, text, warning, fields, verb: "Delete", isDangerous: true },
    async (given) => {
      if (given.name !== name) throw new Error(`That is not “${name}”.`);
      const { ledger_name } = await call("DELETE", page.root);
      location.hash = "#/tenants";
      toast(`Deleted ${name}. Its ledger is kept among the deleted, as ${ledger_name}.`);
    },
  );
}
