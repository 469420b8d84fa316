// The audit log: a tenant's own part, or for the operator all of it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { when } from "./format.js";
import { badge, card, empty, heading, pager, table } from "./ui.js";

export async function audit(page) {
  const found = await get(`${page.root}/audit`, Object.fromEntries(page.query));
  const detail = ([name, value]) =>
    h("small.muted.wrap", `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  const rows = table(found.data, {
    Time: ({ created_at }) => when(created_at, "medium"),
    ...(page.user.isOperator && { Tenant: ({ tenant }) => h("span.wrap", tenant ?? "–") }),
    By: ({ actor }) => h("span.wrap", actor),
    Action: ({ action, method, path }) => [
      h("span.name", action.replaceAll("_", " ")),
      h("small.muted.wrap", `${method} ${path}`),
    ],
    Details: ({ details }) => Object.entries(details).map(detail),
    Outcome: ({ outcome }) => badge(outcome),
  });
  const none = empty("Nothing yet", "Each change shows here, with the key that made it.");
  return [
    heading("Audit log", "Who changed what, newest first."),
    card(null, found.data.length ? rows : none, pager(page, found, "id")),
  ];
}
