// Images that are pasted, dropped or chosen, on their way into a message.

import { element } from "./messages.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// A chat is kept in the browser, which has room for a few megabytes. So a large image is saved again, smaller.
const MAX_BYTES = 400_000;
const MAX_SIDE = 2048;

export class Attachments {
  urls = [];
  #list;
  #onError;

  constructor(list, onError) {
    this.#list = list;
    this.#onError = onError;
  }

  async add(files) {
    for (const file of files) {
      try {
        this.urls.push(await dataUrlOf(file));
      } catch {
        this.#onError(`${file.name} is not an image that this browser can read.`);
      }
      this.#show();
    }
  }

  take() {
    const taken = this.urls.splice(0);
    this.#show();
    return taken;
  }

  #show() {
    const items = this.urls.map((src, index) => {
      const remove = () => {
        this.urls.splice(index, 1);
        this.#show();
      };
      const remover = element("button", { type: "button", ariaLabel: "Remove this image", onclick: remove }, "×");
      return element("li", {}, element("img", { src, alt: "An image to send" }), remover);
    });
    this.#list.replaceChildren(...items);
    this.#list.hidden = !items.length;
  }
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file); // It turns a photo upright.
  if (file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, MAX_SIDE / Math.sqrt(bitmap.width * bitmap.height)); // By area, so long pages stay legible.
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}
