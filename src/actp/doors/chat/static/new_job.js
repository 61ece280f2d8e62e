// The fields that make the New session dialog start a job. They are a draft until it has started.

import { call } from "./api.js";
import { $, fill, say, valuesOf } from "./dom.js";
import { addView, change, state } from "./state.js";
import { keep, loadKept } from "./storage.js";

const form = $("new");

// Returns the folder that the draft had.
export function openJob() {
  const job = { agent: "", id: "new job", kept: null, problem: "" };
  loadKept(job);
  form.reset();
  const { fields = {}, path = [] } = job.kept.forms;
  fill(form.querySelectorAll("[name]"), fields);
  change(state, { job });
  return path;
}

export function keepJob() {
  const { job, folders } = state;
  if (job) keep(job, { forms: { ...job.kept.forms, fields: valuesOf(form), path: folders.path } });
}

// The same request keeps its id, so Start after a lost reply starts no second job.
function idFor(job, request) {
  const text = JSON.stringify(request);
  if (job.kept.forms.sent?.text !== text) keep(job, { forms: { ...job.kept.forms, sent: { text, id: crypto.randomUUID() } } });
  return job.kept.forms.sent.id;
}

export async function startJob({ agent, workspace, task, answer, check, retries }, folder) {
  const { job } = state;
  // The job's own refusal of a folder is worded for a command line.
  await call("GET", `chat/folders?${new URLSearchParams({ workspace, folder })}`);
  const request = {
    prompt: task,
    cwd: ["actp:/", workspace, folder].filter(Boolean).join("/"),
    answer: answer || null,
    check,
    retries: Number(retries),
  };
  const id = idFor(job, [agent, request]);
  await call("POST", `api/v1/agents/${encodeURIComponent(agent)}/jobs`, { ...request, ids: [id] });
  keep(job, { forms: {} });
  return id;
}

addView(({ job }) => {
  $("new-title").textContent = job ? "New job" : "New session";
  Object.assign($("job-fields"), { hidden: !job, disabled: !job });
  $("job-place").hidden = !job;
  $("retries").hidden = !form.elements.check.value.trim();
  if ($("retries").hidden) form.elements.retries.value = 0;
  say($("job-problem"), job?.problem ?? "");
});

form.oninput = keepJob;
