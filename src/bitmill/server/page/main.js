// The chat that is open, and all that can be done with it.

import { Attachments } from "./images.js";
import { AnswerView, element, userView } from "./messages.js";
import * as server from "./server.js";
import * as storage from "./storage.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const MILLISECONDS_PER_CHECK = 4000;

const $ = (id) => document.getElementById(id);

let chat = storage.chat(location.hash.slice(1)) ?? storage.newChat();
let models = [];
let running = null; // The controller of the answer that is being written.
let follows = true; // Whether the view keeps to the end. It does not while the user reads further up.
let nextCheck;
const attachments = new Attachments($("attachments"), notify);

// Models and the connection

async function loadModels() {
  clearTimeout(nextCheck);
  try {
    models = await server.chatModels();
  } catch (error) {
    if (error instanceof server.NeedsKey) return askForKey();
    nextCheck = setTimeout(loadModels, MILLISECONDS_PER_CHECK);
    return notify(error.message);
  }
  notify("");
  $("model").replaceChildren(...models.map(({ name }) => new Option(name, name)));
  $("no-models").hidden = models.length > 0;
  if (!models.length) nextCheck = setTimeout(loadModels, MILLISECONDS_PER_CHECK);
  if (!running) showChat();
}

function notify(text) {
  $("notice").hidden = !text;
  $("notice").firstElementChild.textContent = text;
}

function askForKey() {
  const why = server.hasKey() ? "That key was refused." : "It is the one that `bitmill serve` was started with.";
  $("key").querySelector("p").textContent = `${why} It is kept in this browser.`;
  notify("The server needs its API key.");
  if (!$("key").open) $("key").showModal();
}

// Showing

function showChat() {
  const views = chat.messages.map((message, index) =>
    message.role === "user"
      ? userView(message, (text) => send(text, message.images, index))
      : new AnswerView(message, retry, keepToEnd).view,
  );
  $("messages").replaceChildren(...views);
  $("welcome").hidden = chat.messages.length > 0 || !$("no-models").hidden;
  const wanted = [chat.model, storage.settings().model, models[0]?.name];
  $("model").value = wanted.find((name) => models.some((model) => model.name === name));
  $("model").hidden = $("send").disabled = !models.length;
  showAttach();
  showChats();
  keepToEnd();
}

function can(model, capability) {
  return models.find(({ name }) => name === model)?.capabilities.includes(capability);
}

function showAttach() {
  $("attach").hidden = !can($("model").value, "vision");
}

function showChats() {
  const items = storage.chats().map((each) => {
    const title = each.messages[0].content.slice(0, 80) || "An image";
    const opener = element("button", { className: "title", onclick: () => open(storage.chat(each.id)) }, title);
    const remover = element("button", { className: "delete", ariaLabel: `Delete: ${title}` }, "×");
    remover.onclick = () => confirm(`Delete this chat?\n\n${title}`) && remove(each.id);
    return element("li", { ariaCurrent: each.id === chat.id ? "true" : null }, opener, remover);
  });
  $("chats").replaceChildren(...items);
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
}

function showSidebar(isShown) {
  document.body.classList.toggle("shows-chats", isShown);
  $("menu").ariaExpanded = isShown;
}

function setRunning(controller) {
  running = controller;
  document.body.classList.toggle("is-answering", Boolean(running));
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function keepToEnd() {
  if (follows) $("scroller").scrollTop = $("scroller").scrollHeight;
}

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight}px`;
}

// Acting

function open(other) {
  if (other.id !== chat.id) {
    running?.abort();
    chat = other;
    follows = true;
    showChat();
  }
  showSidebar(false);
}

function remove(id) {
  if (id === chat.id) {
    chat.isDeleted = true;
    open(storage.newChat());
  }
  storage.remove(id);
  showChats();
}

function save(changed) {
  try {
    if (!changed.isDeleted) storage.save(changed);
  } catch {
    notify("The browser has no room to keep this chat. Delete some older ones.");
  }
  showChats();
}

function send(text, images, place = chat.messages.length) {
  if (running) return;
  chat.messages.splice(place, Infinity, { role: "user", content: text, images });
  answer();
}

function retry() {
  if (running) return;
  chat.messages.pop();
  answer();
}

function contentOf({ content, images }) {
  if (!images?.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

function requestBody() {
  const settings = storage.settings();
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const turns = chat.messages.map((message) => ({ role: message.role, content: contentOf(message) }));
  const numbers = NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  const canThink = can(chat.model, "thinking");
  const thinks = settings.think === "on";
  const thinking = canThink && settings.think ? { chat_template_kwargs: { enable_thinking: thinks, thinking: thinks } } : {};
  return { model: chat.model, messages: [...system, ...turns], ...Object.fromEntries(numbers), ...thinking };
}

async function answer() {
  const own = chat;
  const message = { role: "assistant", content: "", reasoning: "", ending: "stopped" };
  own.model = $("model").value;
  const body = requestBody();
  follows = true;
  showChat();
  own.messages.push(message);
  save(own);
  const shown = new AnswerView(message, retry, keepToEnd);
  $("messages").append(shown.view);
  shown.showProgress("Waiting for the model…");
  setRunning(new AbortController());
  try {
    for await (const chunk of server.answer(body, running.signal)) take(chunk, message, shown);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(message, { error: error.message, ending: "error" });
    if (error instanceof server.NeedsKey) askForKey();
  }
  setRunning(null);
  shown.showProgress();
  shown.update();
  save(own);
}

function take({ choices: [choice], prompt_progress: progress, timings }, message, shown) {
  message.content += choice?.delta.content ?? "";
  message.reasoning += choice?.delta.reasoning_content ?? "";
  message.ending = choice?.finish_reason ?? message.ending;
  message.timings = timings;
  if (progress) {
    const [done, total] = [progress.processed, progress.total].map((count) => count.toLocaleString());
    shown.showProgress(`Reading the prompt: ${done} of ${total}`, progress.processed / progress.total);
  } else if (message.content || message.reasoning) {
    shown.showProgress();
    shown.update(true);
  }
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attachments.add([...files]);
}

// Events

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !models.length || !($("prompt").value.trim() || attachments.urls.length)) return;
  send($("prompt").value, attachments.take());
  $("prompt").value = "";
  fitPrompt();
};
$("prompt").oninput = fitPrompt;
$("prompt").onkeydown = (event) => {
  const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) {
    event.preventDefault();
    $("composer").requestSubmit();
  }
};
$("stop").onclick = () => running?.abort();
$("scroller").onscroll = ({ target }) => (follows = target.scrollHeight - target.scrollTop - target.clientHeight < 60);
$("model").onchange = () => {
  storage.change({ model: (chat.model = $("model").value) });
  showAttach();
};
$("attach").onclick = () => $("image-files").click();
$("image-files").onchange = ({ target }) => attachments.add([...target.files]).then(() => (target.value = ""));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
// An office program copies a text together with a picture of it, and the text is what is meant.
addEventListener("paste", (event) => event.clipboardData.types.includes("text/rtf") || takeFiles(event, event.clipboardData));
$("new-chat").onclick = () => open(storage.newChat());
$("menu").onclick = () => showSidebar(true);
$("shade").onclick = () => showSidebar(false);
$("notice").querySelector("button").onclick = loadModels;

const settingsForm = $("settings").querySelector("form");
$("open-settings").onclick = () => {
  for (const field of settingsForm.querySelectorAll("[name]")) field.value = storage.settings()[field.name] ?? "";
  $("settings").showModal();
};
settingsForm.oninput = () => storage.change(Object.fromEntries(new FormData(settingsForm)));
$("key").querySelector("form").onsubmit = ({ target }) => {
  server.setKey(target.key.value);
  target.reset();
  loadModels();
};
addEventListener("storage", showChats);
addEventListener("pagehide", () => running && save(chat));

showChat();
loadModels();
