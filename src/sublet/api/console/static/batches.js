// A tenant's batches, with their progress and their files.

import { call, download, get, path } from "./api.js";
import { h } from "./dom.js";
import { count, when } from "./format.js";
import { ask } from "./forms.js";
import { badge, button, card, empty, heading, live, pager, table } from "./ui.js";

export async function batches(page) {
  const list = await live(page, 2000, async () => {
    const found = await get("v1/batches", { after: page.query.get("after") });
    const none = empty("No batches", "Submit one with the Batch API of OpenAI’s client.");
    return card(null, found.data.length ? rows(found.data) : none, pager(page, found, "id"));
  });
  return [
    heading("Batches", "Files of calls, answered within a day at the flex tier’s price."),
    list,
  ];
}

function rows(found) {
  const save = (text, id) =>
    id && button(text, () => download(path`v1/files/${id}/content`, {}, `${id}.jsonl`), "small");
  return table(found, {
    Batch: ({ id, model, errors }) => [
      h("span.name", id),
      h("small.muted.wrap", model),
      errors?.data.map(({ line, message }) =>
        h("small.wrap.mistaken", line && `Line ${line}: `, message),
      ),
    ],
    Status: ({ status }) => badge(status),
    "#Answered": ({ request_counts: { completed, total } }) =>
      `${count(completed)} of ${count(total)}`,
    "#Failed": ({ request_counts }) => count(request_counts.failed),
    Created: ({ created_at }) => when(created_at),
    Actions: (batch) => [
      save("Output", batch.output_file_id),
      save("Errors", batch.error_file_id),
      ["validating", "in_progress"].includes(batch.status) &&
        button("Cancel", () => cancel(batch), "small.danger"),
    ],
  });
}

function cancel({ id }) {
  const text = "The lines that were answered keep their results. The others are free.";
  ask({ title: "Cancel this batch?", text, verb: "Stop the batch", isDangerous: true }, () =>
    call("POST", path`v1/batches/${id}/cancel`),
  );
}
