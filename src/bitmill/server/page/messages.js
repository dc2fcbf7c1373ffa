// Shows one message. A model's text reaches the page only as text, or as the HTML that the server has made of it.

import { htmlOf } from "./server.js";

const MILLISECONDS_PER_RENDER = 120;

const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function userView(message, onEdit) {
  const view = fromTemplate("user");
  const [text, form, footer] = view.children;
  const editor = form.querySelector("textarea");
  const showEditor = (isShown) => {
    form.hidden = !isShown;
    text.hidden = footer.hidden = isShown;
  };
  text.textContent = editor.defaultValue = message.content;
  text.prepend(...(message.images ?? []).map((src) => element("img", { src, alt: "An image that was sent" })));
  footer.querySelector("[data-action=edit]").onclick = () => {
    showEditor(true);
    editor.focus();
  };
  form.onreset = () => showEditor(false);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (editor.value.trim() || message.images?.length) onEdit(editor.value);
  };
  return view;
}

export class AnswerView {
  #message;
  #onGrowth;
  #rendered = "";
  #isRendering = false;

  constructor(message, onRetry, onGrowth) {
    this.#message = message;
    this.#onGrowth = onGrowth;
    this.view = fromTemplate("assistant");
    this.#part("[data-action=retry]").onclick = onRetry;
    this.#part("[data-action=copy]").onclick = (event) => copy(message.content, event.target);
    this.update();
  }

  // With no arguments, it hides the bar.
  showProgress(words, share) {
    const box = this.#part(".progress");
    box.hidden = !words;
    box.firstElementChild.textContent = words;
    if (share !== undefined) box.lastElementChild.value = share;
    this.#onGrowth();
  }

  update(isRunning = false) {
    const { reasoning, content, error } = this.#message;
    this.#part("details").hidden = !reasoning;
    this.#part("summary").textContent = isRunning && !content ? "Thinking…" : "Thoughts";
    this.#part("details div").textContent = reasoning;
    this.#part(".error").hidden = !error;
    this.#part(".error").textContent = error;
    this.#part("[data-action=copy]").hidden = !content;
    this.#part(".speed").textContent = summaryOf(this.#message);
    this.#onGrowth();
    this.#render();
  }

  #part(selector) {
    return this.view.querySelector(selector);
  }

  // One request at a time, for all the text that has come.
  async #render() {
    if (this.#isRendering) return;
    this.#isRendering = true;
    const box = this.#part(".text");
    while (this.#rendered !== this.#message.content) {
      const text = (this.#rendered = this.#message.content);
      try {
        box.innerHTML = await htmlOf(text);
        box.querySelectorAll("pre").forEach(frameCode);
        box.querySelectorAll("a").forEach((link) => Object.assign(link, { target: "_blank", rel: "noreferrer" }));
      } catch {
        box.replaceChildren(element("div", { className: "plain" }, text));
      }
      this.#onGrowth();
      await new Promise((done) => setTimeout(done, MILLISECONDS_PER_RENDER));
    }
    this.#isRendering = false;
  }
}

function summaryOf({ timings, ending }) {
  const parts = timings ? [counted(timings.predicted_n, "token")] : [];
  if (timings?.predicted_per_second) parts.push(`${timings.predicted_per_second.toFixed(1)} a second`);
  if (timings) parts.push(`prompt read in ${(timings.prompt_ms / 1000).toFixed(1)} s`);
  if (ending === "length") parts.push("cut short");
  if (ending === "stopped") parts.push("Stopped");
  return parts.join(" · ");
}

function frameCode(pre) {
  const language = pre.firstElementChild.className.replace("language-", "");
  const button = element("button", { onclick: () => copy(pre.textContent, button) }, "Copy");
  const frame = element("div", { className: "code" }, element("div", {}, element("span", {}, language), button));
  pre.replaceWith(frame);
  frame.append(pre);
}

// navigator.clipboard is missing over plain HTTP, which is how a phone reaches the server.
function copy(text, button) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const selected = element("textarea", { value: text, readOnly: true });
  button.after(selected);
  selected.select();
  document.addEventListener("copy", write, { once: true });
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", write);
  selected.remove();
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
