// Requests to the server, with the API key.

import { browserStorage } from "./preferences.js";

const KEY_ITEM = "luce.api_key";
const [device, tab] = [browserStorage("localStorage"), browserStorage("sessionStorage")];

export const apiKey = () => tab.getItem(KEY_ITEM) ?? device.getItem(KEY_ITEM) ?? "";

/** Unless `remember` is set, the key is gone when the tab closes. */
export function setApiKey(key, remember = false) {
  for (const storage of [device, tab]) storage.removeItem(KEY_ITEM);
  if (key) (remember ? device : tab).setItem(KEY_ITEM, key);
}

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Returns the error's cause as a clause, in the style of the server's own messages. */
export function explain(error) {
  // `fetch` reports every network failure as a TypeError, whose message differs between browsers.
  if (error instanceof TypeError) return "the server does not answer";
  return error.status === 401 ? "the server needs its API key" : error.message;
}

export async function call(path, options = {}) {
  // A header holds bytes, so the key is sent as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey()));
  const response = await fetch(path, { ...options, headers: { "x-api-key": key } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a reverse proxy's error is not JSON
  throw new ApiError(body?.error?.message ?? `the server answered with status ${response.status}`, response.status);
}

/** Yields the chunks of a streamed chat completion. */
export async function* chatChunks(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
