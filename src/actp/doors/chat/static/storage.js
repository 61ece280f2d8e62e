// What outlives the tab: the token, and for each session what was typed and not yet taken.

import { change, state } from "./state.js";

export const TOKEN_KEY = `actp.token:${location.pathname}`;
const USER_KEY = `actp.user:${location.pathname}`;
const KEPT_PREFIX = `actp.kept:${location.pathname}:`;
const FILES_CACHE = `actp.files:${location.pathname}`;
const FULL = "This browser's storage is full or blocked, so closing the page would lose this text.";

const contents = new Map(); // of attached files, by id

export function loadIdentity() {
  return { token: localStorage.getItem(TOKEN_KEY), user: localStorage.getItem(USER_KEY) ?? "" };
}

export function saveIdentity(token, user) {
  localStorage.setItem(USER_KEY, user);
  localStorage.setItem(TOKEN_KEY, token);
}

export function forgetToken() {
  localStorage.removeItem(TOKEN_KEY);
}

export async function forgetDrafts() {
  for (const key of Object.keys(localStorage)) if (key.startsWith(KEPT_PREFIX)) localStorage.removeItem(key);
  await window.caches?.delete(FILES_CACHE).catch(() => {});
}

function keyOf(session) {
  return KEPT_PREFIX + JSON.stringify([state.user, session.agent, session.id]);
}

// `text` and `files` are the draft. `prompts` were sent and have not begun. `forms` are half filled.
function nothingKept() {
  return { text: "", files: [], prompts: [], forms: {} };
}

// Another tab may have had the session meanwhile.
export function loadKept(session) {
  if (session.unsaved) return;
  const stored = JSON.parse(localStorage.getItem(keyOf(session)));
  change(session, { kept: { ...nothingKept(), ...stored } });
}

export function keep(session, changes) {
  const kept = { ...session.kept, ...changes };
  const text = JSON.stringify(kept);
  try {
    if (text === JSON.stringify(nothingKept())) localStorage.removeItem(keyOf(session));
    else localStorage.setItem(keyOf(session), text);
    change(session, { kept, unsaved: false });
  } catch {
    change(session, { kept, unsaved: true, problem: FULL });
  }
}

// Files are too large for localStorage. Without a cache they last as long as the tab.
async function inCache(work) {
  try {
    return await work(await caches.open(FILES_CACHE));
  } catch {
    return undefined;
  }
}

export async function saveFile(id, content) {
  contents.set(id, content);
  await inCache((cache) => cache.put(`chat/files/${id}`, new Response(JSON.stringify(content))));
}

export async function loadFile(id) {
  return contents.get(id) ?? inCache(async (cache) => (await cache.match(`chat/files/${id}`))?.json());
}

export function forgetFiles(files) {
  for (const { id } of files) {
    contents.delete(id);
    inCache((cache) => cache.delete(`chat/files/${id}`));
  }
}
