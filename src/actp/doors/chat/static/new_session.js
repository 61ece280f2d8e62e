// The dialog that starts a session or a job, with its folder picker.

import { call } from "./api.js";
import { $, element, onSubmit, say, whenChanged } from "./dom.js";
import { keepJob, openJob, startJob } from "./new_job.js";
import { addView, change, state } from "./state.js";

const form = $("new");

async function browse(path) {
  const folders = { path, names: null, more: 0 };
  const alert = form.querySelector("[data-error]");
  change(state, { folders });
  keepJob();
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

addView(({ folders, job }) => {
  const folder = [form.elements.workspace?.value, ...folders.path].join("/");
  const agent = form.elements.agent?.selectedOptions[0]?.text;
  $("folder").textContent = folder;
  // On a phone, a job's own fields push these out of view.
  $("job-summary").textContent = `${agent} in ${folder}`;
  $("job-summary").hidden = !(job && agent && folder);
  $("folder-up").disabled = !folders.path.length;
  whenChanged($("folders"), folders, () => $("folders").replaceChildren(...entries(folders)));
});

function showDialog(path) {
  // Once the fields are drawn, so that they can be read and the first gets the focus.
  queueMicrotask(() => {
    browse(path);
    $("new-dialog").showModal();
    $("new-dialog").scrollTop = 0;
  });
}

$("new-session").onclick = () => {
  change(state, { job: null });
  showDialog([]);
};
$("new-job").onclick = () => showDialog(openJob());
$("folder-up").onclick = () => browse(state.folders.path.slice(0, -1));
form.onchange = ({ target }) => {
  if (target.name === "workspace") browse([]);
};

async function startSession({ agent, workspace }, folder) {
  return (await call("POST", "chat/sessions", { agent, workspace, folder })).session;
}

onSubmit(form, async (fields) => {
  const start = state.job ? startJob : startSession;
  const session = await start(fields, state.folders.path.join("/"));
  location.hash = new URLSearchParams({ agent: fields.agent, session });
});
