// Chats and settings, kept in the browser. Each chat has an entry of its own, so two tabs do not overwrite each other's.

const CHAT = "bitmill.chat.";
const SETTINGS = "bitmill.settings";

export const newChat = () => ({ id: `${Date.now()}-${Math.random().toString(36).slice(2, 8)}`, messages: [] });
export const chat = (id) => JSON.parse(localStorage.getItem(CHAT + id));
export const remove = (id) => localStorage.removeItem(CHAT + id);

export function chats() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(CHAT)).map((key) => key.slice(CHAT.length));
  return ids.map(chat).sort((a, b) => b.changed - a.changed);
}

// If another tab has changed this chat meanwhile, both versions stay. It throws if the browser has no room.
export function save(changed) {
  const stored = chat(changed.id);
  if (stored && stored.changed !== changed.changed) changed.id = newChat().id;
  const now = Date.now();
  localStorage.setItem(CHAT + changed.id, JSON.stringify({ ...changed, changed: now }));
  changed.changed = now;
}

export const settings = () => JSON.parse(localStorage.getItem(SETTINGS)) ?? {};
export const change = (values) => localStorage.setItem(SETTINGS, JSON.stringify({ ...settings(), ...values }));
