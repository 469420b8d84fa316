// The form that sends a model to the server and follows its build: for functions and backbones.

import { ApiError, get, key, upload } from "./api.js";
import { cancelButton } from "./builds.js";
import { fill, h, patch } from "./dom.js";
import { folderPicker } from "./folder.js";
import { percent } from "./format.js";
import { form, input, NAME } from "./forms.js";
import { button, card, toast } from "./ui.js";

const POLL_MS = 400;
const LOST_POLL_MS = 2000;
const CHANGED = "The folder has changed since you chose it. Choose it again.";
const MAYBE_ACCEPTED =
  "No reply came. If the server took the files all the same, Builds lists them.";

/**
 * `adjust` turns the form's values into fields, given the folder's name if one was chosen.
 * `approve` may call it off. `result` takes the form's place at the end.
 */
export function buildForm(page, { url, verb, nameHint, fields, more, adjust, approve, result }) {
  let [files, folder, flaw] = [[], "", null];
  const picker = folderPicker((chosen, folderName, problem) => {
    const { name } = element.elements;
    if (!name.value || (name.value === folder && !page.query.has("name"))) name.value = folderName;
    [files, folder, flaw] = [chosen, folderName, problem];
    name.dispatchEvent(new Event("input", { bubbles: true }));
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
    if (flaw && !given.source) throw new Error(flaw);
    if (Boolean(files.length) === Boolean(given.source)) {
      throw new Error(`Choose a folder or give a source${files.length ? ", but not both" : ""}.`);
    }
    if (approve && !(await approve(given))) return;
    controls.disabled = true;
    try {
      const show = (...state) => patch(progress, bar(...state));
      const accepted = await send(url, adjust(given, files.length ? folder : ""), files, show);
      const built = await follow(accepted, show);
      if (!built) return;
      fill(whole, result(built));
      if (page.signal.aborted) toast(`${given.name} is ready.`);
      whole.querySelector("a.primary").focus();
    } catch (error) {
      if (page.signal.aborted && key.get()) toast(`${given.name}: ${error.message}`, "bad");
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
    show("uploading", done, done < 1 && button("Cancel", () => cancelled.abort(), "small"));
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  try {
    showSent(0);
    await checkReadable(body);
    return await upload(url, body, showSent, cancelled.signal);
  } catch (error) {
    if (!error.isUnanswered) throw error;
    await checkReadable(body);
    throw new Error(MAYBE_ACCEPTED);
  } finally {
    removeEventListener("beforeunload", warn);
  }
}

/** A browser refuses to read a file that changed after it was chosen, and calls that an outage. */
async function checkReadable(body) {
  const files = [...body.values()].filter((value) => value instanceof File);
  await Promise.all(files.map((file) => file.slice(0, 1).arrayBuffer())).catch(() => {
    throw new Error(CHANGED);
  });
}

/** Only the server says that a build has failed. Gives nothing once its key has signed out. */
async function follow(build, show) {
  const secret = key.get();
  let isLost = false;
  while (build.status !== "ready") {
    if (build.status === "failed") throw new ApiError(build.error);
    const note = isLost
      ? "The server does not answer. The build goes on."
      : "It goes on if you leave.";
    const aside = [h("span.muted", note), cancelButton(build)];
    show(isLost ? "out of touch" : (build.stage ?? build.status), build.progress, aside);
    await new Promise((resolve) => setTimeout(resolve, isLost ? LOST_POLL_MS : POLL_MS));
    if (key.get() !== secret) return null;
    try {
      [build, isLost] = [await get(`.${build.status_url}`), false];
    } catch {
      isLost = true;
    }
  }
  return key.get() === secret ? build : null;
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
