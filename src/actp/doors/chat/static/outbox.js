// A prompt stays in storage from Send until its turn begins. If it never does, it is a draft again.

import { $, element, randomId, showKeyed, whenChanged } from "./dom.js";
import { act, isPending, listen } from "./session.js";
import { addView, change, state } from "./state.js";
import { forgetFiles, keep, loadFile } from "./storage.js";

const PROMPT_CHARACTERS = 500000;
const PROMPT_BYTES = 4000000; // with its files; the server takes a little more

export async function sendDraft(session) {
  const { text, files } = session.kept;
  if (text.length > PROMPT_CHARACTERS) {
    throw new Error(`A prompt from this page can be ${PROMPT_CHARACTERS.toLocaleString("en")} characters at most.`);
  }
  const contents = await Promise.all(files.map(({ id }) => loadFile(id)));
  const missing = files.find((_, index) => !contents[index]);
  if (missing) throw new Error(`The browser did not keep ${missing.name}. Remove it, and attach it again.`);
  const label = randomId();
  const action = { do: "prompt", label, text, files: contents };
  if (new Blob([JSON.stringify(action)]).size > PROMPT_BYTES) {
    throw new Error("A prompt with its files can be 4 MB at most. Send some of them in the next one.");
  }
  if (session !== state.session || !session.live || session.kept.text !== text) return;
  keep(session, { text: "", files: [], prompts: [...session.kept.prompts, { label, text, files }] });
  change(session, { following: true });
  act(action);
}

function remove(session, label) {
  const prompt = session.kept.prompts.find((each) => each.label === label);
  return [prompt, session.kept.prompts.filter((each) => each !== prompt)];
}

function began(session, label) {
  const [prompt, prompts] = remove(session, label);
  keep(session, { prompts });
  forgetFiles(prompt?.files ?? []);
}

function putBack(session, label) {
  const [prompt, prompts] = remove(session, label);
  if (!prompt) return;
  const text = [prompt.text, session.kept.text].filter(Boolean).join("\n\n");
  keep(session, { text, files: [...prompt.files, ...session.kept.files], prompts });
}

listen({
  query: (session) => ({ unsettled: session.kept.prompts.map(({ label }) => label).join(",") }),
  news(session, { fates = {}, ended }) {
    for (const [label, fate] of Object.entries(fates)) {
      if (fate.began) began(session, label);
      else putBack(session, label);
      if (fate.reason) change(session, { problem: `Not sent, and back in your draft: ${fate.reason}` });
    }
    if (ended?.code === "unknown_session") for (const { label } of session.kept.prompts) putBack(session, label);
  },
  reply(session, action, error) {
    if (action.do === "prompt" && error) putBack(session, action.label);
  },
});

function sendingBubble({ text, files }) {
  const words = text || files.map(({ name }) => name).join(", ");
  const bubble = element("div", { className: "bubble" }, words);
  return element("div", { className: "prompt queued" }, bubble, element("p", { className: "muted small" }, "Sending…"));
}

addView(({ session }) => {
  const queued = session && !session.ended ? session.queued : [];
  showKeyed($("queued"), queued);
  for (const button of $("queued").querySelectorAll("button")) button.disabled = !session.armed || isPending(session, "take_back");
  const sending = session?.kept.prompts.filter(({ label }) => !queued.some(([key]) => key === label)) ?? [];
  whenChanged($("sending"), sending.map(({ label }) => label), () => $("sending").replaceChildren(...sending.map(sendingBubble)));
});

$("queued").onclick = ({ target }) => {
  if (!target.closest("button")) return;
  const { session } = state;
  const row = target.closest("[data-key]");
  const label = row.dataset.key;
  if (!session.kept.prompts.some((each) => each.label === label)) {
    // The storage was cleared, so the server's copy is the only one.
    const text = row.querySelector(".bubble")?.textContent ?? "";
    keep(session, { prompts: [...session.kept.prompts, { label, text, files: [] }] });
  }
  act({ do: "take_back", label });
};
