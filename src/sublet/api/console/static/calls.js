// The record of calls: a tenant's own, or for the operator everyone's.

import { get, path } from "./api.js";
import { h } from "./dom.js";
import { count, duration, money, picousd, usd, when } from "./format.js";
import { USD, form, input, select } from "./forms.js";
import { transfer } from "./transfers.js";
import { back, badge, button, card, empty, facts, heading, pager, table } from "./ui.js";

const OUTCOMES = [["", "Any"], "completed", "cancelled", "refused", "failed"];
const FLAGS = [
  ["", "Any"],
  ["true", "Yes"],
  ["false", "No"],
];
const modelOf = ({ model, version }) => model && (version ? `${model}@${version}` : model);

export async function calls(page) {
  const query = Object.fromEntries(page.query);
  for (const name of ["since", "until"]) query[name] &&= new Date(query[name]) / 1000;
  const found = await get(`${page.root}/calls`, query);
  const rows = table(found.data, {
    Time: ({ id, created_at }) =>
      h("a.name", { href: path`#/calls/${id}` }, when(created_at, "medium")),
    Model: (call) => [
      h("span.wrap", modelOf(call) ?? "–"),
      page.user.isOperator && h("small.muted.wrap", call.tenant),
    ],
    User: ({ user }) => h("span.wrap", user ?? "–"),
    Outcome: ({ outcome, status, error_code, finish_reason }) => [
      badge(outcome),
      h("small.muted.wrap", `${status} ${error_code ?? finish_reason ?? ""}`),
    ],
    "#TTFT": ({ ttft_ms }) => duration(ttft_ms),
    "#Total": ({ total_ms }) => duration(total_ms),
    "#Cost": ({ cost, refunded }) => [
      money(cost),
      picousd(refunded) > 0n && h("small.muted.wrap", "refunded"),
    ],
  });
  const none = empty("No such calls", "Each shows here when it has ended, for 30 days.");
  return [
    heading("Calls", "Every call, newest first. Prompts and answers are not kept."),
    card(null, filters(page)),
    card(null, found.data.length ? rows : none, pager(page, found, "id")),
  ];
}

function filters(page) {
  const field = (label, name, more) => input(label, name, { value: page.query.get(name), ...more });
  const flag = (label, name) => select(label, name, FLAGS, { value: page.query.get(name) });
  const fields = h(
    "div.fields.tight",
    input("Request or reply id", "id"),
    page.user.isOperator && field("Tenant", "tenant"),
    field("Function", "model", { placeholder: "name or name@2" }),
    field("User", "user"),
    field("Key id", "key"),
    select("Outcome", "outcome", OUTCOMES, { value: page.query.get("outcome") }),
    field("Status", "status", { type: "number", min: 100, max: 599 }),
    field("Error code", "error_code"),
    field("Finish reason", "finish_reason"),
    field("Slower than, in ms", "min_total_ms", { type: "number", min: 0 }),
    field("Costing at least, in USD", "min_cost", USD),
    field("From", "since", { type: "datetime-local" }),
    field("Before", "until", { type: "datetime-local" }),
    flag("Failed over", "failed_over"),
    flag("Refunded", "refunded"),
  );
  return form(fields, h("button.primary", "Find"), async ({ id, ...query }) => {
    const address = id ? path`#/calls/${id}` : `#/calls?${new URLSearchParams(query)}`;
    if (address === location.hash) page.reload();
    else location.hash = address;
  });
}

export async function oneCall(page, id) {
  const call = await get(page.root + path`/calls/${id}`);
  const left = picousd(call.cost) - picousd(call.refunded);
  const known = (value, show) => (value === null ? null : show(value));
  const yesOrNo = (value) => (value ? "Yes" : "No");
  const what = facts({
    Time: when(call.created_at, "medium"),
    Tenant: call.tenant,
    Route: call.route,
    Model: modelOf(call),
    Tier: call.tier,
    Key: call.key_id,
    User: call.user,
    Metadata: known(call.metadata, (pairs) =>
      Object.entries(pairs).map((pair) => h("div", pair.join("="))),
    ),
    Status: call.status,
    "Error code": call.error_code,
    "Finish reason": call.finish_reason,
    Worker: call.worker,
    Failovers: call.failovers,
  });
  const timings = facts({
    "Cold start": known(call.cold, yesOrNo),
    Queue: duration(call.queue_ms),
    Load: duration(call.load_ms),
    Prefill: duration(call.prefill_ms),
    "First token": duration(call.ttft_ms),
    Total: duration(call.total_ms),
    "SLO met": known(call.slo_met, yesOrNo),
  });
  const charge = facts({
    "Input tokens": known(call.input_tokens, count),
    "Of those, cached": known(call.cached_tokens, count),
    "Output tokens": known(call.output_tokens, count),
    Cost: money(call.cost),
    Refunded: money(call.refunded),
  });
  const refund = () => {
    const question = {
      title: `Refund ${call.tenant}`,
      text: `${usd(left)} is left of this charge.`,
      verb: "Refund",
    };
    const fields = { request_id: call.id, amount: usd(left).replace(/[$,]/g, "") };
    return transfer(page, path`admin/tenants/${call.tenant}`, "refunds", question, fields);
  };
  return [
    back("Calls", "#/calls"),
    heading(
      ["Call", badge(call.outcome)],
      call.id,
      page.user.isOperator && left > 0n && button("Refund", refund),
    ),
    card(null, what),
    card("Timings", timings),
    card("Charge", charge),
  ];
}
