// Figures as people read them. Money stays in decimal strings and whole picodollars, never floats.

import { h } from "./dom.js";

const USD_DECIMALS = 12;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => number.toLocaleString("en");
export const short = (number) => SHORT.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const day = (date) => date.toISOString().slice(0, 10);

export function picousd(decimal) {
  const [whole, fraction = ""] = decimal.split(".");
  return BigInt(whole + fraction.padEnd(USD_DECIMALS, "0"));
}

/** Every digit of a decimal string, or of a BigInt of picodollars. */
export function usd(amount) {
  const signed = typeof amount === "string" ? picousd(amount) : amount;
  const digits = String(signed < 0n ? -signed : signed).padStart(USD_DECIMALS + 1, "0");
  const whole = count(BigInt(digits.slice(0, -USD_DECIMALS)));
  const fraction = digits.slice(-USD_DECIMALS).replace(/0+$/, "").padEnd(2, "0");
  return `${signed < 0n ? "−" : ""}$${whole}.${fraction}`;
}

/** The same, with the parts of a cent set back unless they are all that there is. */
export function money(amount) {
  const [, cents, rest] = usd(amount).match(/(.*\.\d\d)(\d*)/);
  return h("span.money", cents, cents.endsWith("$0.00") ? rest : h("small", rest));
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), BYTE_UNITS.length - 1);
  const scaled = size / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 100 ? 1 : 0))} ${BYTE_UNITS[power]}`;
}

export function duration(ms) {
  if (ms === null) return "–";
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

export function when(unixSeconds, timeStyle = "short") {
  const date = new Date(1000 * unixSeconds);
  const text = date.toLocaleString(undefined, { dateStyle: "medium", timeStyle });
  return h("time", { datetime: date.toISOString() }, text);
}
