// The operator's backbones and their prices.

import { call, get, path } from "./api.js";
import { buildForm } from "./build.js";
import { h } from "./dom.js";
import { bytes, count, usd } from "./format.js";
import { ask, input, select, USD } from "./forms.js";
import { back, button, card, empty, heading, pager, table } from "./ui.js";

const PRICES = { price_input: "Input", price_cached: "Cached", price_output: "Output" };

export async function backbones(page) {
  const found = await get("admin/backbones", { after: page.query.get("after") });
  const prices = Object.entries(PRICES).map(([field, label]) => [
    `#${label}`,
    (row) => usd(row[field]),
  ]);
  const rows = table(found.data, {
    Name: ({ name, source }) => [h("span.name", name), h("small.muted.wrap", source ?? "Upload")],
    Model: ({ architecture, precision }) => `${architecture}, ${precision}`,
    "#Size": ({ size_bytes }) => bytes(size_bytes),
    "#Context": ({ context_tokens }) => count(context_tokens),
    ...Object.fromEntries(prices),
    Actions: (row) => [
      button("Prices", () => setPrices(page, row), "small"),
      button("Remove", () => remove(page, row), "small.danger"),
    ],
  });
  const summary = "The base models that tenants share. Prices are for a million tokens.";
  const none = empty("No backbones yet", "Add the base model that your tenants fine-tune.");
  return [
    heading(
      "Backbones",
      summary,
      h("a.button.primary", { href: "#/backbones/new" }, "Add a backbone"),
    ),
    card(null, found.data.length ? rows : none, pager(page, found)),
  ];
}

export function addBackbone(page) {
  const done = h("a.button.primary", { href: "#/backbones" }, "See the backbones");
  const form = buildForm(page, {
    url: "admin/backbones",
    verb: "Add",
    nameHint: "Every tenant can call it by this name.",
    fields: select("Precision", "precision", ["auto", "exact", "bf16", "int8", "int4"]),
    more: [
      input("Context in tokens", "context_tokens", { type: "number", min: 2 }),
      input("Origin", "origin", {
        placeholder: "owner/name",
        hint: "The model that it is, if its folder’s name does not say.",
      }),
      priceFields(),
    ],
    adjust: (given, folder) => (folder ? { origin: folder, ...given } : given),
    result: ({ name }) =>
      card(null, empty(`${name} is ready`, "Tenants can call it and deploy on it.", done)),
  });
  return [
    back("Backbones", "#/backbones"),
    heading("Add a backbone", "A checkpoint in safetensors."),
    form,
  ];
}

function priceFields(backbone) {
  const field = ([name, label]) =>
    input(`${label} price`, name, {
      ...USD,
      value: backbone?.[name],
      required: Boolean(backbone),
      hint: "USD for a million tokens.",
    });
  return Object.entries(PRICES).map(field);
}

function setPrices(page, backbone) {
  const text = "They hold for later calls, to it and to the functions on it.";
  ask(
    { title: `Prices of ${backbone.name}`, text, fields: priceFields(backbone), verb: "Save" },
    async (given) => {
      await call("PATCH", path`admin/backbones/${backbone.name}`, given);
      page.reload();
    },
  );
}

function remove(page, { name }) {
  const text = "Its weights and price rules are removed, unless a function is built on it.";
  ask({ title: `Remove ${name}?`, text, verb: "Remove", isDangerous: true }, async () => {
    await call("DELETE", path`admin/backbones/${name}`);
    page.reload();
  });
}
