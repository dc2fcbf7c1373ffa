// The page's requests to the server that it came from.

const KEY = "bitmill.key";
const LOST = "The connection to bitmill is lost. Check that `bitmill serve` is still running.";

export class NeedsKey extends Error {}

export const hasKey = () => localStorage.getItem(KEY) !== null;
export const setKey = (key) => localStorage.setItem(KEY, key.trim());

async function request(path, body, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${localStorage.getItem(KEY)}` } : {};
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(lost);
  if (response.status === 401) throw new NeedsKey("The server needs its API key.");
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
    throw new Error(error.message ?? error);
  }
  return response;
}

function lost(error) {
  throw error.name === "AbortError" ? error : new Error(LOST);
}

export async function chatModels() {
  const { models } = await (await request("api/tags")).json();
  return models.filter((model) => model.capabilities.includes("tools"));
}

// The server escapes all HTML that is in the text.
export async function htmlOf(text) {
  return (await (await request("markdown", { text })).json()).html;
}

// Yields the chunks of a streamed answer.
export async function* answer(body, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true }, return_progress: true };
  const response = await request("v1/chat/completions", { ...body, ...streaming }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new Error(LOST);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
