// A tenant's invoices, and one of them in full.

import { all, download, get, path } from "./api.js";
import { h } from "./dom.js";
import { money, usd, when } from "./format.js";
import { transfers } from "./transfers.js";
import { button, card, empty, facts, table } from "./ui.js";
import { COUNTS } from "./usage.js";

const MONTH = new Intl.DateTimeFormat("en", { month: "long", year: "numeric", timeZone: "UTC" });
const monthOf = ({ month }) => MONTH.format(new Date(month));

export async function invoices(page) {
  const found = (await all(`${page.root}/invoices`, "month")).reverse();
  const rows = table(found, {
    Month: (row) => h("a.name", { href: `${page.home}/invoices/${row.month}` }, monthOf(row)),
    Number: ({ number }) => h("span.wrap", number),
    Issued: ({ issued_at }) => when(issued_at),
    "#Closing balance": ({ closing_balance }) => money(closing_balance),
    "#Total": ({ total }) => h("strong", money(total)),
  });
  const soFar = h("a.button", { href: `${page.home}/invoices/current` }, "This month so far");
  const none = empty("No invoices yet", "A month is invoiced about an hour after its end, in UTC.");
  const summary = "One for each month with a charge, a credit or a refund.";
  return [
    page.heading("Invoices", summary, soFar),
    card(null, found.length ? rows : none),
    !page.tenant && (await transfers(page)), // the operator has them on the tenant's first tab
  ];
}

export async function invoice(page, month) {
  const url = page.root + path`/invoices/${month}`;
  const found = await get(url);
  const save = (text, format) =>
    button(text, () => download(url, { format }, `${found.number}.${format}`));
  const summary = facts({
    "Opening balance": money(found.opening_balance),
    Credited: money(found.credited),
    Charged: money(found.charged),
    Refunded: money(found.refunded),
    "Closing balance": money(found.closing_balance),
    Total: h("strong", money(found.total)),
  });
  const amount = { "#Amount": (row) => money(row.amount) };
  const section = (title, rows, columns) =>
    rows.length > 0 && card(title, table(rows, { ...columns, ...amount }));
  const transfer = { Day: ({ day }) => day, Id: idOf };
  const rated = found.lines.flatMap((line) =>
    line.rates.length ? line.rates.map((rate) => ({ ...line, ...rate })) : line,
  );
  return [
    page.heading(
      monthOf(found),
      found.final
        ? `Invoice ${found.number}`
        : "So far. It becomes an invoice when the month is over.",
      save("Download CSV", "csv"),
      save("Download for printing", "html"),
    ),
    card(null, summary),
    section("Charges", rated, {
      Model: ({ model, tier }) => [h("span.name", model), h("small.muted.wrap", tier)],
      "#Prices a million": pricesOf,
      ...COUNTS,
    }),
    section("Credits", found.credits, transfer),
    section("Refunds", found.refunds, transfer),
  ];
}

function idOf({ id, credit_id, request_id }) {
  const undone = credit_id ? `Reversal of ${credit_id}` : request_id;
  return [h("span.wrap", id), undone && undone !== id && h("small.muted.wrap", undone)];
}

/** The first release's invoices have none. */
function pricesOf({ price_input, price_cached, price_output, price_multiplier }) {
  if (!price_input) return "–";
  const parts = [
    `${usd(price_input)} in`,
    `${usd(price_cached)} cached`,
    `${usd(price_output)} out`,
  ];
  if (price_multiplier !== "1.00") parts.push(`×${price_multiplier}`);
  return parts.map((part) => h("div", h("small", part)));
}
