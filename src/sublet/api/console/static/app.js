// The frame around the views: who is signed in, the navigation, and the route in the URL's hash.
//
// A view is a function of a `page` and of the route's parameters, and gives the nodes to show.

import * as api from "./api.js";
import { audit } from "./audit.js";
import { addBackbone, backbones } from "./backbones.js";
import { batches } from "./batches.js";
import { builds } from "./builds.js";
import { calls, oneCall } from "./calls.js";
import { deploy } from "./deploy.js";
import { fill, h, s } from "./dom.js";
import { oneFunction } from "./function.js";
import { functions } from "./functions.js";
import { invoice, invoices } from "./invoices.js";
import { keys } from "./keys.js";
import { playground } from "./playground.js";
import { priceBook, prices } from "./prices.js";
import { identify, signIn } from "./sign_in.js";
import { ofTenant, tenant } from "./tenant.js";
import { tenants } from "./tenants.js";
import { timeline } from "./timeline.js";
import { button, card, empty, heading, problem } from "./ui.js";
import { usage } from "./usage.js";
import { workers } from "./workers.js";

// A section's first route is the one in the navigation. Its icon is an SVG path.
// Any one of its scopes opens it.
const CALLS = {
  name: "Calls",
  scopes: ["deploy", "billing"],
  icon: "M4 6h1M9 6h11M4 12h1M9 12h11M4 18h1M9 18h11",
  routes: { calls, "calls/*": oneCall },
};
const PRICES = { name: "Prices", scopes: ["billing"], icon: "M3 4h8l10 10-7 7L3 11zM7.5 8h.5" };
const AUDIT = {
  name: "Audit log",
  scopes: ["deploy"],
  icon: "M12 3l8 3v6c0 5-4 8-8 9-4-1-8-4-8-9V6zM9 12l2 2 4-4",
  routes: { audit },
};
const TENANT_SECTIONS = [
  {
    name: "Functions",
    scopes: ["deploy"],
    icon: "M12 3l9 5-9 5-9-5zM3 12l9 5 9-5M3 16l9 5 9-5",
    routes: { functions, "functions/*": oneFunction, deploy, builds },
  },
  {
    name: "Playground",
    scopes: ["infer"],
    icon: "M4 5h16v11H10l-4 4v-4H4zM8 9h8M8 12h5",
    routes: { playground },
  },
  CALLS,
  { name: "Batches", scopes: ["infer"], icon: "M8 3h13v13H8zM4 8v12h12", routes: { batches } },
  {
    name: "Usage",
    scopes: ["billing"],
    icon: "M4 20h16M7 16v-4M12 16V5M17 16V9",
    routes: { usage },
  },
  {
    name: "Invoices",
    scopes: ["billing"],
    icon: "M6 3h12v18l-3-2-3 2-3-2-3 2zM9 8h6M9 12h6",
    routes: { invoices, "invoices/*": invoice },
  },
  { ...PRICES, routes: { prices } },
  {
    name: "Keys",
    scopes: ["deploy"],
    icon: "M4 16a4 4 0 108 0 4 4 0 10-8 0M11 13l9-9M16 8l3 3",
    routes: { keys },
  },
  AUDIT,
];
const OPERATOR_SECTIONS = [
  { name: "Timeline", icon: "M3 6h8M15 6h6M7 12h11M3 18h4M11 18h10", routes: { timeline } },
  { name: "Workers", icon: "M4 4h16v7H4zM4 13h16v7H4zM7 7.5h1M7 16.5h1", routes: { workers } },
  CALLS,
  {
    name: "Tenants",
    icon: "M8 8a4 4 0 108 0 4 4 0 10-8 0M4 21c0-8 16-8 16 0",
    routes: {
      tenants,
      "tenants/*": ofTenant(tenant),
      "tenants/*/usage": ofTenant(usage),
      "tenants/*/invoices": ofTenant(invoices),
      "tenants/*/invoices/*": ofTenant(invoice),
      "tenants/*/prices": ofTenant(prices),
      "tenants/*/keys": ofTenant(keys),
    },
  },
  {
    name: "Backbones",
    icon: "M12 3l8 4v10l-8 4-8-4V7zM4 7l8 4 8-4M12 11v10",
    routes: { backbones, "backbones/new": addBackbone, builds },
  },
  { ...PRICES, routes: { prices: priceBook } },
  AUDIT,
];

const main = h("main", { tabindex: -1 });
const toasts = h("div", { id: "toasts", role: "status" });
let user = null;
let sections = [];
let opened = new AbortController();

function enter(who) {
  user = who;
  sections = user.isOperator ? OPERATOR_SECTIONS : TENANT_SECTIONS;
  const link = ({ name, icon, routes }) => {
    const drawing = s(
      "svg.icon",
      { viewBox: "0 0 24 24", "aria-hidden": true },
      s("path", { d: icon }),
    );
    return h("a", { href: `#/${Object.keys(routes)[0]}` }, drawing, name);
  };
  const side = h(
    "aside",
    h("a.brand", { href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Sublet"),
    h("nav", { "aria-label": "Sections" }, sections.map(link)),
    h("a.reference", { href: "docs" }, "API reference"),
    h("div.user", h("strong", user.name), button("Sign out", signOut, "small")),
  );
  fill(document.body, h("div.frame", side, main), toasts);
  navigate();
}

function signOut() {
  history.replaceState(null, "", "console"); // the next key may not have this page
  leave();
}

function leave(error) {
  api.key.forget();
  start(error);
}

async function start(error) {
  user = null;
  opened.abort();
  fill(main);
  fill(toasts);
  try {
    if (api.key.get()) return enter(await identify(api.key.get()));
  } catch (refusal) {
    error = refusal;
  }
  document.title = "Sign in · Sublet";
  fill(document.body, signIn(enter, error), toasts);
  document.querySelector("input").focus();
}

function navigate() {
  if (!user) return;
  document.querySelector("dialog")?.close();
  fill(main, h("p.loading", { role: "status" }, "Loading…"));
  main.focus();
  scrollTo(0, 0);
  show();
}

/** Shows the view in the hash. The last one stays until this one has its data. */
async function show() {
  opened.abort();
  const { signal } = (opened = new AbortController());
  const [route, search] = location.hash.replace(/^#\/?/, "").split("?");
  const { name, scopes, view, parameters } = match(route || home());
  document.title = `${name} · Sublet`;
  for (const link of document.querySelectorAll("aside nav a")) {
    link.ariaCurrent = link.textContent === name ? "page" : null;
  }
  const page = {
    user,
    signal, // aborted when the page is left
    href: `#/${route || home()}`,
    query: new URLSearchParams(search),
    root: user.isOperator ? "admin" : "v1", // of its routes in the API
    home: "#", // and in the console
    heading,
    reload: show,
  };
  let content;
  try {
    content = isAllowed(scopes)
      ? await view(page, ...parameters.map(decodeURIComponent))
      : locked(name, scopes[0]);
  } catch (error) {
    content = [heading(name), problem(error), h("div.actions", button("Try again", show))];
  }
  if (!signal.aborted) fill(main, content);
}

function isAllowed(scopes) {
  return !scopes || scopes.some((scope) => user.scopes.includes(scope));
}

function home() {
  const allowed = sections.find(({ scopes }) => isAllowed(scopes));
  return Object.keys(allowed.routes)[0];
}

function match(route) {
  for (const { name, scopes, routes } of sections) {
    for (const [pattern, view] of Object.entries(routes)) {
      const found = route.match(`^${pattern.replaceAll("*", "([^/]+)")}$`);
      if (found) return { name, scopes, view, parameters: found.slice(1) };
    }
  }
  const start = h("a.button", { href: "#/" }, "Go to the start");
  const view = () => card(null, empty("No such page", "It may be for another kind of key.", start));
  return { name: "No such page", view, parameters: [] };
}

function locked(name, scope) {
  const text = `Yours has only ${user.scopes.join(" and ")}. Sign in with another key to see this.`;
  return [heading(name), card(null, empty(`This needs a key with the scope “${scope}”`, text))];
}

addEventListener("hashchange", navigate);
addEventListener("stale", () => user && !main.querySelector("form") && show());
addEventListener("unauthorized", (event) => user && leave(event.detail));
start();
