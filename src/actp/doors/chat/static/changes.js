// The Changes dialog. It lists the files, and loads one's diff when its row is opened.

import { call } from "./api.js";
import { $, element, say, showHtml, showKeyed, whenChanged } from "./dom.js";
import { addView, change, state } from "./state.js";

function ask(path, { agent, id }, more = {}) {
  return call("GET", `${path}?${new URLSearchParams({ agent, session: id, ...more })}`);
}

async function loadFiles(session) {
  const changes = { loading: true, error: "", summary: "", files: [], diffs: new Map() };
  change(session, { changes });
  const answer = await ask("chat/changes", session).catch((error) => ({ error: error.message }));
  change(changes, { ...answer, loading: false });
}

// One that failed is asked for again when its row is next opened.
async function loadDiff(session, path) {
  const { diffs } = session.changes;
  if (diffs.has(path) && !diffs.get(path).error) return;
  const diff = { html: "", error: "" };
  diffs.set(path, diff);
  change(diff, {});
  change(diff, await ask("chat/changes/file", session, { path }).catch((error) => ({ error: error.message })));
}

function drawDiff(node, { html, error }) {
  if (html) node.innerHTML = html;
  else node.replaceChildren(element("p", { className: error ? "notice bad small" : "muted small" }, error || "Loading…"));
}

addView(({ session }) => {
  const changes = session?.changes;
  $("open-changes").hidden = session?.ended?.code === "unknown_session";
  $("changes-loading").hidden = !changes?.loading;
  $("reload-changes").disabled = Boolean(changes?.loading);
  say($("changes-error"), changes?.error ?? "");
  showHtml($("changes-summary"), changes?.summary ?? "");
  showKeyed($("changed-files"), changes?.files ?? []);
  for (const row of $("changed-files").children) {
    const diff = changes.diffs.get(row.dataset.key);
    if (diff) whenChanged(row.lastElementChild, [diff.html.length, diff.error], () => drawDiff(row.lastElementChild, diff));
  }
});

function showDialog() {
  loadFiles(state.session);
  $("changes-dialog").showModal();
}

$("open-changes").onclick = showDialog;
$("status").onclick = ({ target }) => {
  if (target.closest("[data-changes]")) showDialog();
};
$("reload-changes").onclick = () => loadFiles(state.session);
$("changes-dialog").onclose = () => {
  if (state.session && !$("changes-dialog").open) change(state.session, { changes: null });
};
$("changed-files").addEventListener(
  "toggle",
  ({ target }) => {
    if (target.open && state.session?.changes) loadDiff(state.session, target.dataset.key);
  },
  { capture: true }, // it does not bubble
);
