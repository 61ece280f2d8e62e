// The chat page. The server renders and escapes all HTML; this script places it and sends actions.
// Every address is relative to the page, so that a proxy may put a prefix before it.

const SILENCE_MS = 12000; // the server speaks every 4 s
const LONGEST_RETRY_MS = 4000;
const ARMING_MS = 400; // a tap meant for what was there before must not answer a new question
const NEAR_END_PX = 60;
const PROMPT_CHARACTERS = 500000;
const TOKEN_KEY = `actp.token:${location.pathname}`;
const REVOKED = "This device's token was revoked or has expired.";

const $ = (id) => document.getElementById(id);
const place = () => new URLSearchParams(location.hash.slice(1));
const token = () => localStorage.getItem(TOKEN_KEY);
const sendingKey = () => `sending:${location.href}`;
const sending = () => sessionStorage.getItem(sendingKey()); // the label of a prompt whose fate is not yet known
const draft = $("composer").elements.text;
const sources = new WeakMap(); // the HTML that each node was made from

let socket = null;
let timer = 0; // waits for the socket's next word, or for the next try
let failures = 0;
let ended = false;
let live = false; // this socket has shown the session as it is now
let justSent = false; // Stop takes the place of Send, where a double tap would hit it
let lastSent = "";
let composer = {};
let atEnd = true;

// Showing

// Messages put commands between backticks.
function say(node, text) {
  const code = (words) => Object.assign(document.createElement("code"), { textContent: words });
  node.replaceChildren(...text.split(/`([^`]+)`/).map((words, index) => (index % 2 ? code(words) : words)));
  node.hidden = !text;
}

function showScreen(id) {
  for (const screen of document.querySelectorAll(".screen")) screen.hidden = screen.id !== id;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function showTimes(root) {
  for (const node of root.querySelectorAll("time")) {
    const moment = new Date(node.dataset.time * 1000);
    const minutes = Math.floor((Date.now() - moment) / 60000);
    if (minutes < 1) node.textContent = "now";
    else if (minutes < 60) node.textContent = `${minutes} min ago`;
    else if (minutes < 24 * 60) node.textContent = `${Math.floor(minutes / 60)} h ago`;
    else node.textContent = moment.toLocaleDateString([], { month: "short", day: "numeric" });
  }
}

// The node for `html`: `old` itself if nothing changed, else a new one in its place.
function refreshed(old, html) {
  if (old && sources.get(old) === html) return old;
  const template = document.createElement("template");
  template.innerHTML = html;
  const node = document.adoptNode(template.content.firstElementChild);
  sources.set(node, html);
  showTimes(node);
  if (old?.querySelector("details")?.open) node.querySelector("details")?.toggleAttribute("open", true);
  const focused = old?.contains(document.activeElement);
  old?.replaceWith(node);
  if (focused) (node.querySelector("summary") ?? node).focus({ preventScroll: true });
  const answers = node.querySelector(".answers");
  if (answers) {
    answers.disabled = true;
    setTimeout(() => (answers.disabled = false), ARMING_MS);
  }
  return node;
}

function showKeyed(parent, entries) {
  const old = new Map([...parent.children].map((node) => [node.dataset.key, node]));
  const keys = new Set(entries.map(([key]) => key));
  for (const [key, node] of old) if (!keys.has(key)) node.remove();
  entries.forEach(([key, html], index) => {
    const node = refreshed(old.get(key), html);
    node.dataset.key = key;
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

function showRows(rows, whole) {
  const keyed = rows.map(([entry, piece, html]) => [String(entry * 1e6 + piece), html]);
  if (whole) return showKeyed($("log"), keyed);
  for (const [key, html] of keyed) {
    let before = $("log").lastElementChild;
    while (before && Number(before.dataset.key) > Number(key)) before = before.previousElementSibling;
    const node = refreshed(before?.dataset.key === key ? before : null, html);
    node.dataset.key = key;
    if (!node.isConnected) before ? before.after(node) : $("log").prepend(node);
  }
}

function showComposer() {
  const typed = draft.value.trim() !== "";
  $("composer").hidden = !composer.shown || ended;
  $("stop").hidden = !composer.working;
  $("stop").disabled = !live || justSent;
  $("send").hidden = composer.working && !typed;
  $("send").disabled = !live || !composer.open || Boolean(sending()) || !typed;
  $("tail").inert = !live;
  draft.readOnly = Boolean(sending());
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight + 2}px`;
}

function setDraft(text) {
  draft.value = text;
  sessionStorage.setItem(location.href, text.slice(0, PROMPT_CHARACTERS));
}

function keepEnd() {
  if (atEnd) $("scroll").scrollTop = $("scroll").scrollHeight;
  $("latest").hidden = atEnd;
}

// What each key of the server's news does.
const shows = {
  host: (name) => ($("host").textContent = name),
  device: (name) => ($("device").textContent = name),
  older: (more) => say($("older"), more ? "Older sessions are not listed." : ""),
  earlier: (more) => ($("earlier").hidden = !more),
  heading: (html) => ($("heading").innerHTML = html),
  tail: (entries) => showKeyed($("tail"), entries),
  composer: (state) => ([composer, live] = [state, true]),
  choices(html) {
    if (sources.get($("choices")) !== html) $("choices").innerHTML = html;
    sources.set($("choices"), html);
  },
  sessions(entries) {
    showKeyed($("sessions"), entries);
    $("no-sessions").hidden = entries.length > 0;
  },
  rows(rows, news) {
    const fromEnd = $("scroll").scrollHeight - $("scroll").scrollTop;
    showRows(rows, news.whole);
    if ("earlier" in news && !news.whole) $("scroll").scrollTop = $("scroll").scrollHeight - fromEnd;
  },
  sent() {
    sessionStorage.removeItem(sendingKey());
    lastSent = draft.value;
    setDraft("");
  },
  refused(text) {
    sessionStorage.removeItem(sendingKey());
    say($("problem"), text);
  },
  unsent: () => setDraft(draft.value || lastSent),
  error: (text) => say($("problem"), text),
  ended({ code, message }) {
    if (code === "unauthorized") return forget(REVOKED);
    ended = true;
    hangUp();
    say($("problem"), message);
    $("again").hidden = code === "unknown_session";
  },
};

// The socket

function hangUp() {
  clearTimeout(timer);
  if (socket) socket.onmessage = socket.onclose = null;
  socket?.close();
  socket = null;
  live = false;
  showComposer();
}

function connect() {
  hangUp();
  // A page that nobody sees must not count as a person who could answer.
  if (ended || document.hidden || !token() || place().has("pair")) return;
  const address = new URL(`chat/socket?${place()}`, location.href);
  address.searchParams.set("sending", sending() ?? "");
  address.searchParams.set("pieces", "");
  address.protocol = address.protocol.replace("http", "ws");
  socket = new WebSocket(address, ["actp.chat", `bearer.${token()}`]);
  timer = setTimeout(retry, SILENCE_MS);
  socket.onclose = retry;
  let pieces = "";
  socket.onmessage = ({ data }) => {
    clearTimeout(timer);
    timer = setTimeout(retry, SILENCE_MS);
    failures = 0;
    $("offline").hidden = true;
    // A long message comes in pieces: "+" starts each but the last, and "=" starts that.
    if (data[0] === "+" || data[0] === "=") pieces += data.slice(1);
    if (data[0] === "+") return;
    const news = JSON.parse(pieces || data);
    pieces = "";
    for (const key in news) shows[key]?.(news[key], news);
    showComposer();
    keepEnd();
  };
}

function retry() {
  hangUp();
  $("offline").hidden = failures === 0;
  timer = setTimeout(connect, Math.min(100 * 2 ** failures, LONGEST_RETRY_MS));
  // A socket does not say why it was refused. This call forgets a token that is no longer valid.
  if (failures++) call("GET", "api/v1/info").catch(() => {});
}

function act(action) {
  say($("problem"), "");
  if (live) socket.send(JSON.stringify(action));
}

async function call(method, path, body) {
  const used = token();
  const headers = used ? { Authorization: `Bearer ${used}` } : {};
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (answer?.error === "unauthorized" && used === token()) forget(REVOKED);
  if (!answer || !response.ok) throw new Error(answer?.message ?? "The server cannot be reached. Try again.");
  return answer;
}

// Going places

function forget(reason) {
  localStorage.removeItem(TOKEN_KEY);
  $("sessions").replaceChildren();
  go();
  say($("why-unpaired"), reason);
}

function go() {
  hangUp();
  [ended, failures, composer, atEnd, lastSent] = [false, 0, {}, true, ""];
  for (const id of ["log", "tail", "heading"]) $(id).replaceChildren();
  for (const id of ["offline", "problem", "again", "earlier", "latest"]) $(id).hidden = true;
  for (const alert of document.querySelectorAll("form [role=alert]")) alert.hidden = true;
  draft.value = sessionStorage.getItem(location.href) ?? "";
  if (place().has("pair")) showScreen("pairing");
  else if (!token()) showScreen("unpaired");
  else showScreen(place().has("session") ? "session" : "list");
  connect();
}

function onSubmit(id, work) {
  const form = $(id);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.classList.contains("busy")) return;
    form.classList.add("busy");
    say(form.querySelector("[role=alert]"), "");
    await work(Object.fromEntries(new FormData(form))).catch((error) => say(form.querySelector("[role=alert]"), error.message));
    form.classList.remove("busy");
  };
}

onSubmit("pair", async ({ device }) => {
  const paired = await call("POST", "chat/pair", { code: place().get("pair"), device });
  const replaced = token();
  localStorage.setItem(TOKEN_KEY, paired.token);
  if (replaced) await fetch("chat/pair", { method: "DELETE", headers: { Authorization: `Bearer ${replaced}` } }).catch(() => null);
  location.replace("#");
});

onSubmit("unpair", async () => {
  await call("DELETE", "chat/pair");
  forget("");
});

onSubmit("new", async (fields) => {
  const { session } = await call("POST", "chat/sessions", fields);
  location.hash = new URLSearchParams({ agent: fields.agent, session });
});

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if ($("send").disabled) return;
  if (draft.value.length > PROMPT_CHARACTERS) {
    return say($("problem"), `A prompt from this page can be ${PROMPT_CHARACTERS.toLocaleString("en")} characters at most.`);
  }
  sessionStorage.setItem(sendingKey(), crypto.getRandomValues(new Uint32Array(2)).join("-"));
  act({ do: "prompt", text: draft.value, label: sending() });
  justSent = atEnd = true;
  setTimeout(() => {
    justSent = false;
    showComposer();
  }, ARMING_MS);
  showComposer();
};

$("tail").onsubmit = (event) => {
  event.preventDefault();
  const data = new FormData(event.target);
  const values = Object.fromEntries([...data.keys()].map((name) => [name, data.getAll(name)]));
  act({ do: "answer", question: event.target.dataset.question, choice: event.submitter.value, values });
};

draft.oninput = () => {
  setDraft(draft.value);
  showComposer();
};

draft.onkeydown = (event) => {
  const sends = matchMedia("(pointer: fine)").matches ? !event.shiftKey : event.ctrlKey || event.metaKey;
  if (event.key === "Enter" && sends && !event.isComposing) $("composer").onsubmit(event);
};

$("scroll").onscroll = ({ target }) => {
  atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_END_PX;
  $("latest").hidden = atEnd;
};

$("latest").onclick = () => {
  atEnd = true;
  keepEnd();
};

$("stop").onclick = () => act({ do: "cancel" });
$("earlier").onclick = () => act({ do: "earlier" });
$("again").onclick = go;
for (const button of document.querySelectorAll("[data-opens]")) button.onclick = () => $(button.dataset.opens).showModal();
for (const button of document.querySelectorAll("[data-closes]")) button.onclick = () => button.closest("dialog").close();
$("pair").elements.device.value = navigator.userAgent.match(/iPhone|iPad|Android/)?.[0] ?? "Browser";
new ResizeObserver(keepEnd).observe($("scroll"));
setInterval(() => showTimes(document), 30000);
addEventListener("hashchange", go);
addEventListener("online", connect);
document.addEventListener("visibilitychange", connect);
go();
