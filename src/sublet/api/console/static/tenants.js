// The operator's list of tenants.

import { all, call, path } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, count, money, picousd, when } from "./format.js";
import { ask, input, NAME, select, showSecret, USD } from "./forms.js";
import { badge, button, card, empty, heading, segments, table, tiles } from "./ui.js";

const MAX_ROWS = 200;
const ORDERS = {
  Name: (a, b) => a.name.localeCompare(b.name),
  "Highest spend": (a, b) => Number(picousd(b.spent_this_month) - picousd(a.spent_this_month)),
  "Lowest balance": (a, b) => Number(picousd(a.balance) - picousd(b.balance)),
  "Most storage": (a, b) => b.storage_bytes - a.storage_bytes,
  Newest: (a, b) => b.created_at - a.created_at,
};

export async function tenants(page) {
  const shown = page.query.get("show") === "deleted" ? "deleted" : "";
  const found = await all("admin/tenants", "name", { deleted: Boolean(shown) });
  const [sums, list] = [h("div.stack"), h("div.stack")];
  const search = input("Search", "search", { type: "search", oninput: draw });
  const order = select("Sort by", "order", Object.keys(ORDERS), { onchange: draw });

  function draw() {
    const text = search.querySelector("input").value.trim().toLowerCase();
    const matching = found.filter(({ name }) => name.toLowerCase().includes(text));
    const sorted = matching.toSorted(ORDERS[order.querySelector("select").value]);
    const total = (field) => money(matching.reduce((sum, row) => sum + picousd(row[field]), 0n));
    const more = sorted.length > MAX_ROWS && `${MAX_ROWS} are listed`;
    fill(
      sums,
      tiles(
        ["Tenants", count(matching.length), more],
        ["Total spent this month", total("spent_this_month")],
        ["Total balance", total("balance")],
      ),
    );
    const isFirst = !found.length && !shown;
    const none = isFirst
      ? empty("No tenants yet", "Create one to get a key for deploying and calling models.")
      : empty("No such tenants");
    fill(list, card(null, sorted.length ? rows(sorted.slice(0, MAX_ROWS)) : none));
  }

  draw();
  return [
    heading(
      "Tenants",
      "Each has its own functions, keys, limits and bill.",
      segments(page, "Which", "show", { "": "Current", deleted: "Deleted" }, shown),
      button("New tenant", () => create(page), "primary"),
    ),
    sums,
    h("div.fields", search, order),
    list,
  ];
}

function rows(found) {
  return table(found, {
    Name: ({ name }) => h("a.name", { href: path`#/tenants/${name}` }, name),
    Status: ({ status }) => badge(status),
    "#This month": ({ spent_this_month }) => money(spent_this_month),
    "#Balance": ({ balance }) => money(balance),
    "#Storage": ({ storage_bytes }) => bytes(storage_bytes),
    Created: ({ created_at }) => when(created_at),
  });
}

function create(page) {
  const fields = [
    input("Name", "name", NAME),
    input("Opening credit in USD", "credit", { ...USD, placeholder: "0" }),
  ];
  ask({ title: "New tenant", fields, verb: "Create" }, async (given) => {
    const made = await call("POST", "admin/tenants", given);
    showSecret(`The first key of ${made.name}`, made.api_key);
    page.reload();
  });
}
