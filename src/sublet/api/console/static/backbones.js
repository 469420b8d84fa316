// The operator's backbones and their prices.

import { all, call, get, path } from "./api.js";
import { buildForm } from "./build.js";
import { openBuilds } from "./builds.js";
import { h } from "./dom.js";
import { bytes, count, usd } from "./format.js";
import { ask, changed, input, select, USD } from "./forms.js";
import { inForce, PRICES } from "./prices.js";
import { back, button, card, empty, heading, live, pager, table } from "./ui.js";

export async function backbones(page) {
  const list = await live(page, 2000, async () => {
    const builds = await openBuilds(page);
    const found = await get("admin/backbones", { after: page.query.get("after") });
    const none = empty("No backbones yet", "Add the base model that your tenants fine-tune.");
    return [
      builds,
      card(null, found.data.length ? rows(page, found.data) : none, pager(page, found)),
    ];
  });
  return [
    heading(
      "Backbones",
      "The base models that tenants share. Prices are for a million tokens.",
      h("a.button", { href: "#/builds" }, "Builds"),
      h("a.button.primary", { href: "#/backbones/new" }, "Add a backbone"),
    ),
    list,
  ];
}

function rows(page, found) {
  const prices = Object.entries(PRICES).map(([field, label]) => [
    `#${label}`,
    (row) => usd(row[field]),
  ]);
  return table(found, {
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
}

export function addBackbone(page) {
  const done = h("a.button.primary", { href: "#/backbones" }, "See the backbones");
  const form = buildForm(page, {
    url: "admin/backbones",
    verb: "Add",
    nameHint: "Every tenant can call it by this name.",
    fields: [
      select("Precision", "precision", ["auto", "exact", "bf16", "int8", "int4"]),
      priceFields(),
    ],
    more: [
      input("Context in tokens", "context_tokens", { type: "number", min: 2 }),
      select("KV bits", "kv_bits", [["", "Default (16)"], "8"]),
      input("Origin", "origin", {
        placeholder: "owner/name",
        hint: "The model that it is, if its folder’s name does not say.",
      }),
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

async function setPrices(page, backbone) {
  const url = path`admin/backbones/${backbone.name}`;
  const narrower = inForce(await all("admin/prices", "id")).filter(
    (rule) =>
      rule.price_input &&
      (rule.backbone ? rule.backbone === backbone.name && (rule.tenant || rule.tier) : rule.tenant),
  );
  const who = new Set(narrower.map(({ tenant, tier }) => tenant ?? `the ${tier} tier`));
  const question = {
    title: `Prices of ${backbone.name}`,
    text: "They hold for later calls, to it and to the functions on it.",
    warning: who.size > 0 && `Rules in the price book overrule them for ${[...who].join(", ")}.`,
    fields: priceFields(backbone),
    verb: "Save",
  };
  ask(question, async (given) => {
    const changes = changed(given, backbone);
    // The server would take an input price alone for cached tokens too.
    if (changes.price_input) changes.price_cached ??= (await get(url)).price_cached;
    await call("PATCH", url, changes);
    page.reload();
  });
}

function remove(page, { name }) {
  const text = "Its weights and price rules are removed, unless a function is built on it.";
  ask({ title: `Remove ${name}?`, text, verb: "Remove", isDangerous: true }, async () => {
    await call("DELETE", path`admin/backbones/${name}`);
    page.reload();
  });
}
