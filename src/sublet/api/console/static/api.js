// The REST API, called with the tab's key. Paths are relative, so they keep a proxy's prefix.

const STORED_KEY = "sublet-key";
const PAGE_ITEMS = 1000;

export class ApiError extends Error {
  constructor({ message, code, param }, status = 0) {
    super(message);
    Object.assign(this, { code, param, status });
  }

  /** Sublet itself gave no answer, so what was asked for may have happened all the same. */
  get isUnanswered() {
    return this.code === "unanswered";
  }
}

export const key = {
  get: () => sessionStorage.getItem(STORED_KEY),
  set: (secret) => sessionStorage.setItem(STORED_KEY, secret),
  forget: () => sessionStorage.clear(),
};

/** What a tab remembers under a name, until it signs out. */
export const memory = {
  get: (name) => JSON.parse(sessionStorage.getItem(name)),
  set: (name, value) => sessionStorage.setItem(name, JSON.stringify(value)),
  forget: (name) => sessionStorage.removeItem(name),
};

/** A template tag that escapes each value as one part of a URL. */
export function path(texts, ...values) {
  return String.raw(texts, ...values.map(encodeURIComponent));
}

/** The response, once it is known to be a success. */
export async function request(method, url, { body, query = {}, headers, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const secret = key.get();
  if (!secret) throw new Error("You have signed out.");
  const response = await fetch(search.size ? `${url}?${search}` : url, {
    method,
    signal,
    cache: "no-store",
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${secret}`, "content-type": "application/json", ...headers },
  }).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (!response.ok) throw refusal(response.status, await response.text(), secret);
  return response;
}

export async function call(method, url, body, headers) {
  const response = await request(method, url, { body, headers });
  return response.json().catch(() => Promise.reject(unreachable()));
}

export async function get(url, query) {
  return (await request("GET", url, { query })).json();
}

/** Every item of a list. `cursor` names the field that `after` takes. */
export async function all(url, cursor, query) {
  const items = [];
  for (;;) {
    const page = await get(url, { ...query, limit: PAGE_ITEMS, after: items.at(-1)?.[cursor] });
    items.push(...page.data);
    if (!page.has_more) return items;
  }
}

/** Posts a form. `fetch` would not say how much of it has been sent. */
export function upload(url, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const [xhr, secret] = [new XMLHttpRequest(), key.get()];
    xhr.open("POST", url);
    xhr.setRequestHeader("authorization", `Bearer ${secret}`);
    xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onerror = () => reject(unreachable());
    xhr.onabort = () => reject(new Error("The upload was cancelled."));
    xhr.onload = () => {
      if (xhr.status === 202) resolve(JSON.parse(xhr.response));
      else reject(refusal(xhr.status, xhr.response, secret));
    };
    signal.onabort = () => xhr.abort();
    xhr.send(form);
  });
}

/** The chunks of a streamed answer. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}

/** Saves a response as a file. A plain link could not send the key. */
export async function download(url, query, name) {
  const file = await (await request("GET", url, { query })).blob();
  // With its own type, a page that is opened from this URL would have the console's origin.
  const href = URL.createObjectURL(new Blob([file], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function unreachable() {
  return new ApiError({ message: "The server cannot be reached.", code: "unanswered" });
}

function refusal(status, text, secret) {
  let error;
  try {
    error = new ApiError(JSON.parse(text).error, status);
  } catch {
    const message = `The server, or a proxy, answered ${status}.`;
    error = new ApiError({ message, code: status >= 500 ? "unanswered" : null }, status);
  }
  // A late refusal of an earlier key must not sign out whoever came since.
  if (status === 401 && secret === key.get())
    dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}
