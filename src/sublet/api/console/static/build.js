// The form that sends a model to the server and follows its build: for functions and backbones.

import { ApiError, get, upload } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { folderPicker } from "./folder.js";
import { percent } from "./format.js";
import { form, input, NAME } from "./forms.js";
import { button, card, toast } from "./ui.js";

const POLL_MS = 400;
const OUTAGE_PATIENCE_MS = 30_000; // a build outlives a restart of the server

/**
 * `adjust` turns the form's values into fields, given the folder's name if one was chosen.
 * `result` takes the form's place at the end.
 */
export function buildForm(page, { url, verb, nameHint, fields, more, adjust, result }) {
  let [files, folder] = [[], null];
  const picker = folderPicker((chosen, folderName) => {
    [files, folder] = [chosen, chosen.length ? folderName : null];
    element.elements.name.value ||= folderName;
    element.elements.name.dispatchEvent(new Event("input", { bubbles: true }));
  });
  const controls = h(
    "fieldset.stack",
    picker,
    input("Or a source", "source", {
      placeholder: "owner/name",
      hint: "A hub id or an s3:// folder, which the server downloads.",
    }),
    h(
      "div.fields",
      input("Name", "name", { ...NAME, value: page.query.get("name"), hint: nameHint }),
      fields,
    ),
    h(
      "details",
      { open: page.query.has("name") },
      h("summary", "More options"),
      h("div.fields", more),
    ),
  );
  const progress = h("div.stack");
  const whole = h("div.stack.narrow");
  const element = form([controls, progress], h("button.primary", verb), async (given) => {
    if (Boolean(files.length) === Boolean(given.source)) {
      throw new Error(`Choose a folder or give a source${files.length ? ", but not both" : ""}.`);
    }
    controls.disabled = true;
    try {
      const show = (...state) => patch(progress, bar(...state));
      const accepted = await send(url, adjust(given, folder), files, show);
      fill(whole, result(await follow(accepted, show)));
      if (page.signal.aborted) toast(`${given.name} is ready.`);
      whole.querySelector("a.primary").focus();
    } catch (error) {
      if (page.signal.aborted) toast(`${given.name} failed: ${error.message}`);
      throw error;
    } finally {
      controls.disabled = false;
      fill(progress);
    }
  });
  fill(whole, card(null, element));
  return whole;
}

async function send(url, given, files, show) {
  const body = new FormData();
  for (const [name, value] of Object.entries(given)) body.append(name, value);
  for (const [name, file] of files) body.append("file", file, name);
  const cancelled = new AbortController();
  const showSent = (done) =>
    show(
      "uploading",
      done,
      button("Cancel", () => cancelled.abort(), "small"),
    );
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  try {
    showSent(0);
    return await upload(url, body, showSent, cancelled.signal);
  } finally {
    removeEventListener("beforeunload", warn);
  }
}

async function follow(build, show) {
  let answeredMs = performance.now();
  while (build.status !== "ready") {
    if (build.status === "failed") throw new ApiError(build.error);
    show(build.stage ?? build.status, build.progress, h("span.muted", "It goes on if you leave."));
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    try {
      build = await get(`.${build.status_url}`);
      answeredMs = performance.now();
    } catch (error) {
      const isOutage = !error.status || error.status >= 500;
      if (!isOutage || performance.now() - answeredMs > OUTAGE_PATIENCE_MS) throw error;
    }
  }
  return build;
}

function bar(stage, done, aside) {
  return h(
    "div.progress",
    h(
      "div.actions",
      h("strong", { role: "status" }, stage),
      done > 0 && h("span", percent(done)),
      aside,
    ),
    h("progress", { value: done || null, "aria-label": stage }),
  );
}
