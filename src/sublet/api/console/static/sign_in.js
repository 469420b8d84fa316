// Asks for a key, and finds out whose it is.

import * as api from "./api.js";
import { h } from "./dom.js";
import { form, input } from "./forms.js";
import { card, problem } from "./ui.js";

const TENANT_PREFIX = "sk-sublet-"; // an admin key may be any text

export function signIn(enter, error) {
  const reason = error && problem(error);
  const hint = "A tenant’s key, or the admin key. It is kept only in this tab.";
  const field = input("API key", "key", { type: "password", required: true, hint });
  const submit = async ({ key }) => {
    reason?.remove();
    enter(await identify(unwrapped(key)));
  };
  return h(
    "main.gate",
    h("h1.brand", h("img", { src: "console/icon.svg", alt: "" }), "Sublet"),
    card(null, form([field, reason], h("button.primary", "Sign in"), submit)),
    h(
      "p.muted",
      ["No key yet? ", h("code", "sublet serve --demo"), " prints one. The admin key is the file "],
      [h("code", "admin-key"), " in the server’s data folder."],
    ),
  );
}

/** A key is often copied with its header, its variable or its quotes. */
function unwrapped(pasted) {
  const tenants = pasted.match(/sk-sublet-\w+/)?.[0];
  const bare = (text) => text.replace(/^["'`“‘](.*)["'`”’]$/, "$1").trim();
  return (
    tenants ??
    bare(bare(pasted).replace(/^(authorization:\s*)?bearer\s+|^(export )?SUBLET_\w+=/i, ""))
  );
}

/** Keeps the key, unless the server refuses it. */
export async function identify(secret) {
  if (!/^[ -~]+$/.test(secret)) throw new Error("A key has only plain letters, digits and signs.");
  api.key.set(secret);
  try {
    if (secret.startsWith(TENANT_PREFIX)) {
      const account = await api.get("v1/account");
      return { ...account, scopes: account.key.scopes };
    }
    await api.get("admin/backbones", { limit: 1 });
    return { name: "Operator", isOperator: true, scopes: ["infer", "deploy", "billing"] };
  } catch (error) {
    if (error.status === 401 || error.status === 403) api.key.forget();
    if (error.status === 401 && !secret.startsWith(TENANT_PREFIX)) {
      error.message = `This is not the admin key, and a tenant’s key begins with ${TENANT_PREFIX}.`;
    }
    throw error;
  }
}
