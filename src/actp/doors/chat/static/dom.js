// Places text and HTML. The server renders and escapes all HTML; the scripts make only text.

const sources = new WeakMap(); // what each node was made from

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Calls `draw` only if `source` differs from the last one for this node.
export function whenChanged(node, source, draw) {
  const text = JSON.stringify(source);
  if (sources.get(node) === text) return;
  sources.set(node, text);
  draw();
}

export function showHtml(node, html) {
  whenChanged(node, html, () => (node.innerHTML = html));
}

// Messages put commands between backticks. An empty one hides the node.
export function say(node, text) {
  whenChanged(node, text, () => {
    const parts = text.split(/`([^`]+)`/);
    node.replaceChildren(...parts.map((words, index) => (index % 2 ? element("code", {}, words) : words)));
  });
  node.hidden = !text;
}

export function showTimes(root) {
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
export function refreshed(old, key, html) {
  if (old && sources.get(old) === html) return old;
  const template = element("template", { innerHTML: html });
  const node = document.adoptNode(template.content.firstElementChild);
  node.dataset.key = key;
  sources.set(node, html);
  showTimes(node);
  if (old?.querySelector("details")?.open) node.querySelector("details")?.toggleAttribute("open", true);
  const focused = old?.contains(document.activeElement);
  old?.replaceWith(node);
  if (focused) (node.querySelector("summary") ?? node).focus({ preventScroll: true });
  return node;
}

// Makes the children match `entries`, which are keys with HTML. Returns the new nodes.
export function showKeyed(parent, entries) {
  const old = new Map([...parent.children].map((node) => [node.dataset.key, node]));
  const keys = new Set(entries.map(([key]) => key));
  for (const [key, node] of old) if (!keys.has(key)) node.remove();
  const added = [];
  entries.forEach(([key, html], index) => {
    const node = refreshed(old.get(key), key, html);
    if (node !== old.get(key)) added.push(node);
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
  return added;
}

export function valuesOf(form) {
  const data = new FormData(form);
  return Object.fromEntries([...data.keys()].map((name) => [name, data.getAll(name)]));
}

// `values` are as `valuesOf` gave them.
export function fill(inputs, values) {
  for (const input of inputs) {
    const given = values[input.name] ?? [];
    if (input.type === "checkbox" || input.type === "radio") input.checked = given.includes(input.value);
    else if (given.length) input.value = given[0];
  }
}

// Runs `work` with the form's fields, once at a time, and shows its error in the form.
export function onSubmit(form, work) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.classList.contains("busy")) return;
    const alert = form.querySelector("[data-error]");
    form.classList.add("busy");
    say(alert, "");
    await work(Object.fromEntries(new FormData(form))).catch((error) => say(alert, error.message));
    form.classList.remove("busy");
  };
}

export function randomId() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}
