// Credits, refunds and reversals: their list, and the dialog that makes one exactly once.

import { call, get, memory, path } from "./api.js";
import { h } from "./dom.js";
import { money, usd, when } from "./format.js";
import { ask, input, USD } from "./forms.js";
import { button, card, pager, table } from "./ui.js";

export async function transfers(page) {
  const found = await get(`${page.root}/transfers`, { after: page.query.get("after"), limit: 20 });
  const mayReverse = page.user.isOperator && page.tenant.status !== "deleted";
  const rows = table(found.data, {
    Kind: ({ kind }) => h("span.name", kind),
    Id: ({ id, request_id, credit_id }) => [
      h("span.wrap", id),
      request_id &&
        h("small.wrap", "of ", h("a", { href: path`#/calls/${request_id}` }, request_id)),
      credit_id && h("small.muted.wrap", `of ${credit_id}`),
    ],
    Made: ({ created_at }) => when(created_at),
    "#Amount": ({ amount }) => money(amount),
    Actions: (row) =>
      mayReverse && row.kind === "credit" && button("Reverse", () => reverse(page, row), "small"),
  });
  const title = "Credits, refunds and reversals";
  return found.data.length > 0 && card(title, rows, pager(page, found, "cursor"));
}

function reverse(page, { id, amount }) {
  const text = "A new entry takes it back. What has been spent of it is then owed.";
  const question = { title: `Reverse the credit of ${usd(amount)}?`, text, verb: "Reverse" };
  return transfer(page, page.root, "reversals", question, { credit_id: id, amount });
}

/**
 * Asks for an amount and posts it with `fields`. Its id is kept until the server has answered, even
 * over a reload, so trying again after a lost reply moves no money twice.
 */
export async function transfer(page, root, kind, question, { amount: value, ...fields } = {}) {
  const url = `${root}/${kind}`;
  const name = `${url} ${JSON.stringify(fields)}`;
  const unanswered = memory.get(name);
  const listed = unanswered && (await get(`${root}/transfers`)).data;
  const made = listed?.find(({ id }) => id === unanswered);
  const fresh = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  const id = unanswered && !made ? unanswered : fresh;
  if (made) memory.forget(name);
  const warning =
    made && `Your last one, of ${usd(made.amount)}, went through. This would be another.`;
  const amount = input("Amount in USD", "amount", { ...USD, required: true, value });
  return ask({ ...question, warning, fields: amount }, async (given) => {
    memory.set(name, id);
    await call("POST", url, { ...fields, ...given }, { "idempotency-key": id });
    memory.forget(name);
    page.reload();
  });
}
