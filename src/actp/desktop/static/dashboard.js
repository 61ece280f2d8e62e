// The server draws every page and dialog. This fetches them, and acts on these attributes:
//   data-dialog  opens a view as a dialog     data-action  posts data-fields, or the form
//   data-ask     confirms an action first     data-copy    puts its text on the clipboard
//   data-keep    keeps what was typed in it   data-close, data-more

const REFRESH_MS = 1000;
const PATIENCE_MS = 10_000; // for a view; an action may take as long as it needs
const TOAST_MS = { good: 1500, bad: 8000 };
const GONE = "The dashboard has stopped. Start actp again, or run actp dashboard, for a new link.";
const SILENT = "The dashboard does not answer. It may be suspended; this page goes on when it does.";

const $ = (selector, root = document) => root.querySelector(selector);
const main = $("main");
const dialog = $("dialog");
const toast = $("#toast");
const tabs = [...document.querySelectorAll(".tabs a")];
const kept = new Map(); // the data-keep elements by id, also while another tab is shown
let newest = 0; // the number of the last refresh, whose answer alone is shown
let refreshTimer, toastTimer, linkProblem;

async function call(path, body, key = localStorage.getItem("key")) {
  const options = { method: body ? "POST" : "GET", body, headers: { Authorization: `Bearer ${key}` } };
  const signal = body ? null : AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, { ...options, signal }).catch(() => {
    throw Object.assign(new Error(signal?.aborted ? SILENT : GONE), { title: "Not connected" });
  });
  if (response.ok) return response.text();
  const { message = "Something went wrong. See actp's log." } = await response.json().catch(() => ({}));
  if (response.status !== 401) throw new Error(message);
  throw Object.assign(new Error(linkProblem ?? message), { title: "A new link is needed" });
}

function parse(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content;
}

function copyOf(template) {
  return $(template).content.cloneNode(true);
}

// Changes only what differs, so that focus and selected text survive an update.
function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => {
    const rest = [...old.childNodes].slice(index);
    const twin = rest.find((each) => each.nodeName === node.nodeName && each.id === node.id);
    if (!twin || (!node.id && twin !== rest[0])) return old.insertBefore(node, rest[0] ?? null);
    while (old.childNodes[index] !== twin) old.childNodes[index].remove();
    if (twin.nodeType !== Node.ELEMENT_NODE) return twin.data === node.data || (twin.data = node.data);
    if (twin.hasAttribute("data-keep") || twin.ariaBusy === "true" || twin.isEqualNode(node)) return;
    for (const { name } of [...twin.attributes]) if (!node.hasAttribute(name)) twin.removeAttribute(name);
    for (const { name, value } of node.attributes) twin.setAttribute(name, value);
    morph(twin, node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

// When the focused button has gone, the keyboard goes on in the page rather than before the tabs.
function keepFocus() {
  if (!dialog.open && document.activeElement === document.body) main.focus({ preventScroll: true });
}

function restoreKept(page) {
  for (const fresh of page.querySelectorAll("[data-keep]")) {
    const earlier = kept.get(fresh.id);
    if (!earlier) kept.set(fresh.id, fresh);
    else if (!earlier.isConnected) fresh.replaceWith(earlier);
  }
}

async function refresh() {
  const number = ++newest;
  const [hash, query = ""] = location.hash.split("?");
  const tab = tabs.find((each) => each.hash === hash) ?? tabs[0];
  for (const each of tabs) each.ariaCurrent = each === tab ? "page" : null;
  const page = await call(`/api/${tab.hash.slice(1)}?${query}`).then(parse, (error) => {
    const trouble = copyOf("#trouble");
    $("h1", trouble).textContent = error.title ?? "This needs mending first";
    $("p", trouble).textContent = error.message;
    return trouble;
  });
  if (number !== newest) return;
  restoreKept(page);
  document.title = `${tab.textContent} · actp`;
  const state = $("#state", page) ?? document.createElement("span");
  state.remove();
  $("#state").className = state.className;
  morph($("#state"), state);
  const focused = document.activeElement;
  morph(main, page);
  if (!focused.isConnected) keepFocus();
  clearTimeout(refreshTimer);
  if (!document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS);
}

function say(text, tone) {
  Object.assign(toast, { textContent: text, className: `notice ${tone}`, hidden: false });
  (dialog.open ? dialog : document.body).append(toast);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_MS[tone]);
}

function show(content) {
  dialog.replaceChildren(content);
  if (dialog.open) $("button", dialog).focus();
  else dialog.showModal();
}

async function act(button, { action }, fields) {
  if (button.ariaBusy === "true") return;
  const alert = button.type === "submit" && $("[role=alert]", button.form);
  button.ariaBusy = "true";
  try {
    const next = await call(`/api/${action}`, new URLSearchParams(fields));
    kept.delete(button.form?.id);
    if (next) show(parse(next));
    else if (dialog.contains(button)) dialog.close();
    else if (alert) scrollTo(0, 0); // the form gives way to its result
  } catch (error) {
    if (alert?.isConnected) Object.assign(alert, { textContent: error.message, hidden: false });
    else say(error.message, "bad");
  }
  button.ariaBusy = null;
  await refresh();
}

function confirmFirst(button) {
  const form = $("form", copyOf("#confirm"));
  $("h2", form).textContent = button.dataset.ask;
  $("p", form).textContent = button.dataset.detail;
  $("[type=submit]", form).textContent = button.textContent;
  Object.assign(form.dataset, { action: button.dataset.action, fields: button.dataset.fields });
  show(form);
}

async function press(button) {
  const { dataset } = button;
  if ("close" in dataset) dialog.close();
  else if (dataset.ask) confirmFirst(button);
  else if (dataset.action) await act(button, dataset, dataset.fields);
  else if (dataset.dialog) show(parse(await call(`/api/${dataset.dialog}`)));
  else if (dataset.copy) await navigator.clipboard.writeText(dataset.copy).then(() => say("Copied", "good"));
  else if ("more" in dataset) {
    const first = $("[name=folder]", button.form);
    Object.assign(first.parentNode.appendChild(first.cloneNode()), { value: "" }).focus();
  }
}

async function suggestFolders({ target }) {
  if (target.list?.id !== "folders") return;
  const path = target.value;
  const options = await call(`/api/folders?${new URLSearchParams({ path })}`).catch(() => "");
  if (target.value === path) morph(target.list ?? $("#folders"), parse(options));
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[type=button]");
  if (button) press(button).catch((error) => say(error.message, "bad"));
});
document.addEventListener("submit", (event) => {
  const form = event.target;
  event.preventDefault();
  act($("[type=submit]", form), form.dataset, form.dataset.fields ?? new FormData(form));
});
document.addEventListener("input", suggestFolders);
document.addEventListener("focusin", suggestFolders);
document.addEventListener("visibilitychange", refresh);
window.addEventListener("hashchange", refresh);
dialog.addEventListener("close", () => {
  if (!dialog.open) dialog.replaceChildren(); // it may hold a token
  keepFocus();
});

const code = new URLSearchParams(location.search).get("t");
if (code) {
  history.replaceState(null, "", `/${location.hash}`);
  await call("/enter", new URLSearchParams(), code).then(
    (answer) => localStorage.setItem("key", JSON.parse(answer).key),
    (error) => (linkProblem = error.message),
  );
}
refresh();
