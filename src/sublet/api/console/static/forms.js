// Labelled controls, forms that show their own failure, and dialogs.

import { fill, h } from "./dom.js";
import { button, copyable, problem, toast } from "./ui.js";

export const NAME = {
  required: true,
  pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,63}",
  title:
    "Use up to 64 letters, digits, dots, dashes and underscores, with a letter or digit first.",
};
// Not of the type "number", which would make a float of it.
export const USD = {
  inputmode: "decimal",
  pattern: "\\d+(\\.\\d*)?|\\.\\d+",
  title: "Write an amount with a dot, such as 12.50.",
};
const UNKNOWN_OUTCOME = "No reply came, so this may have happened all the same.";
const BOUNDS = { ">=": "at least", ">": "more than", "<=": "at most", "<": "less than" };

let controls = 0;

export function labelled(label, control, hint) {
  const id = (control.id = `control-${++controls}`);
  if (hint) control.setAttribute("aria-describedby", `${id}-hint`);
  const note = hint && h("small.muted", { id: `${id}-hint` }, hint);
  return h("div.field", h("label", { for: id }, label), control, note);
}

export function input(label, name, { hint, ...attributes } = {}) {
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return labelled(label, h("input", { name, ...plain, ...attributes }), hint);
}

/** Each option is a value, or [value, text]. */
export function select(label, name, options, { hint, value, ...attributes } = {}) {
  const option = ([own, text = own]) => h("option", { value: own, selected: own === value }, text);
  const items = options.map((item) => option([item].flat()));
  return labelled(label, h("select", { name, ...attributes }, items), hint);
}

export function checkbox(label, name, { hint, ...attributes } = {}) {
  const field = labelled(label, h("input", { type: "checkbox", name, ...attributes }), hint);
  field.classList.add("check");
  return field;
}

/** What is filled in, by the controls' names. A checkbox is there only if it is ticked. */
export function values(form) {
  const filled = [...form.elements].filter(
    ({ name, type, value, checked }) => name && (type === "checkbox" ? checked : value),
  );
  const read = ({ type, value, valueAsNumber, files }) =>
    ({ checkbox: true, number: valueAsNumber, file: files?.[0] })[type] ?? value;
  return Object.fromEntries(filled.map((control) => [control.name, read(control)]));
}

/** The fields whose values differ from `before`, so that another tab's changes stand. */
export function changed(given, before) {
  return Object.fromEntries(Object.entries(given).filter(([name, own]) => own !== before[name]));
}

/** `submit` gets the values, and does not run twice at once. */
export function form(content, buttons, submit) {
  const failure = h("div.stack");
  const element = h(
    "form.stack",
    { novalidate: true },
    content,
    failure,
    h("div.actions", buttons),
  );
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    fill(failure);
    if (!validate(element)) return;
    element.ariaBusy = "true";
    try {
      await submit(values(element));
    } catch (error) {
      const control = error.status === 400 && element.elements[error.param?.split(".").at(-1)];
      if (control?.id) mark(control, inPlainWords(error.message));
      else fill(failure, problem(error));
    }
    element.ariaBusy = null;
  };
  return element;
}

/** Trims what was typed, and says at each field what is wrong with it. */
export function validate(element) {
  for (const old of element.querySelectorAll(".mistake")) old.remove();
  for (const control of [...element.elements].reverse()) {
    control.ariaInvalid = null;
    if (control.type === "text" || control.type === "password")
      control.value = control.value.trim();
    if (control.willValidate && !control.validity.valid) mark(control, mistakeIn(control));
  }
  return !element.querySelector(".mistake");
}

function mistakeIn({ validity, min, max, title }) {
  if (validity.valueMissing) return "This is needed.";
  if (validity.rangeUnderflow) return `It must be at least ${min}.`;
  if (validity.rangeOverflow) return `It must be at most ${Number(max).toLocaleString("en")}.`;
  if (validity.stepMismatch) return "It must be a whole number.";
  return title || "Write a number, such as 12 or 0.5.";
}

/** The server's checks of a field's type speak of JSON, which a form's user never sees. */
function inPlainWords(message) {
  if (!message.startsWith("Expected `")) return message;
  const [, sign, bound] = message.match(/([<>]=?) ([\d.e+-]*\d)/) ?? [];
  if (!sign)
    return message.startsWith("Expected `int")
      ? "It must be a whole number."
      : "This is not valid.";
  const unit = message.includes("length") ? " long" : "";
  return `It must be ${BOUNDS[sign]} ${Number(bound).toLocaleString("en")}${unit}.`;
}

function mark(control, text) {
  control.closest("details")?.setAttribute("open", "");
  control.ariaInvalid = "true";
  control.after(h("small.mistake", { role: "alert" }, text));
  control.focus();
}

/**
 * A dialog that stays open, with the cause, until `submit` succeeds or it is cancelled. Gives which.
 * A request that has been sent cannot be called back, so until its reply there is no Cancel.
 */
export function ask({ title, text, warning, fields, verb, isDangerous }, submit = () => {}) {
  const cancel = button("Cancel", () => dialog.close());
  const confirm = h(`button.primary.${isDangerous ? "danger" : ""}`, verb);
  const sending = h("span.muted", { hidden: true }, "Sent. Waiting for the reply…");
  const notes = [text && h("p.muted", text), warning && h("p.notice", warning)];
  const content = form([notes, fields], [sending, cancel, confirm], async (given) => {
    [cancel.disabled, sending.hidden] = [true, false];
    try {
      await submit(given);
      if (!dialog.open) dispatchEvent(new Event("stale")); // the page was left meanwhile
      dialog.close("done");
    } catch (error) {
      if (error.isUnanswered) {
        error.message = `${UNKNOWN_OUTCOME} The page shows how things stand, once it can.`;
        cancel.textContent = "Close";
        dispatchEvent(new Event("stale"));
      }
      if (!dialog.open) toast(`${title.replace(/\?$/, "")}: ${error.message}`, "bad");
      throw error;
    } finally {
      [cancel.disabled, sending.hidden] = [false, true];
    }
  });
  const dialog = open(title, content);
  const stayOpen = (event) => {
    if (cancel.disabled && (event.type === "cancel" || event.key === "Escape"))
      event.preventDefault();
  };
  dialog.oncancel = stayOpen;
  addEventListener("keydown", stayOpen); // a browser lets a dialog refuse only one cancel
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      removeEventListener("keydown", stayOpen);
      resolve(dialog.returnValue === "done");
    }),
  );
}

export function showSecret(title, secret) {
  const warning = h(
    "p.muted",
    "Copy it now. The server keeps only a hash, and cannot show it again.",
  );
  const done = button("Done", () => dialog.close(), "primary");
  const dialog = open(title, h("div.stack", warning, copyable(secret), h("div.actions", done)));
}

function open(title, content) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), content);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
