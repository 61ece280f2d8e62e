// The New session dialog, with its folder picker.

import { call } from "./api.js";
import { $, element, onSubmit, say, whenChanged } from "./dom.js";
import { addView, change, state } from "./state.js";

const form = $("new");

async function browse(path) {
  const folders = { path, names: null, more: 0 };
  const alert = form.querySelector("[data-error]");
  change(state, { folders });
  say(alert, "");
  const workspace = form.elements.workspace.value;
  if (!workspace) return;
  try {
    const listing = await call("GET", `chat/folders?${new URLSearchParams({ workspace, folder: path.join("/") })}`);
    change(folders, { names: listing.folders, more: listing.more });
  } catch (error) {
    if (state.folders === folders) say(alert, error.message);
  }
}

function entries({ path, names, more }) {
  const entry = (name) => element("button", { type: "button", className: "entry", onclick: () => browse([...path, name]) }, name);
  const note = (words) => element("p", { className: "muted small" }, words);
  if (!names) return [];
  if (!names.length) return [note("There are no folders in it.")];
  return [...names.map(entry), ...(more ? [note(`${more} more are not shown.`)] : [])];
}

addView(({ folders }) => {
  $("folder").textContent = [form.elements.workspace?.value, ...folders.path].join("/");
  $("folder-up").disabled = !folders.path.length;
  whenChanged($("folders"), folders, () => $("folders").replaceChildren(...entries(folders)));
});

$("new-session").onclick = () => {
  $("new-dialog").showModal();
  browse([]);
};
$("folder-up").onclick = () => browse(state.folders.path.slice(0, -1));
form.onchange = ({ target }) => {
  if (target.name === "workspace") browse([]);
};

onSubmit(form, async ({ agent, workspace }) => {
  const { session } = await call("POST", "chat/sessions", { agent, workspace, folder: state.folders.path.join("/") });
  location.hash = new URLSearchParams({ agent, session });
});
