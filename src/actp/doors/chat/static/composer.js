// The draft, Send and Stop. Each button has its own place and does one thing.

import { $ } from "./dom.js";
import { sendDraft } from "./outbox.js";
import { act, isPending } from "./session.js";
import { addView, change, state } from "./state.js";
import { keep } from "./storage.js";

const draft = $("draft");

function hasDraft({ kept }) {
  return kept.text.trim() !== "" || kept.files.length > 0;
}

function canSend(session) {
  const isBusy = session.has_prompt || session.kept.prompts.length > 0 || session.preparing > 0;
  return session.live && hasDraft(session) && !isBusy;
}

function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight + 2}px`;
}

addView(({ session }) => {
  const text = session?.kept.text ?? "";
  if (draft.value !== text) draft.value = text;
  if (!session) return;
  // A removed session's draft stays, to be copied.
  const isRemoved = session.ended?.code === "unknown_session";
  $("composer").hidden = session.ended ? !(isRemoved && text) : !session.shared;
  $("controls").hidden = isRemoved;
  $("send").disabled = !canSend(session);
  $("stop").hidden = session.turn === null;
  $("stop").disabled = !session.armed || isPending(session, "stop");
  fitDraft();
});

async function submit(event) {
  event.preventDefault();
  const { session } = state;
  if (!canSend(session)) return;
  change(session, { preparing: session.preparing + 1 });
  await sendDraft(session).catch((error) => change(session, { problem: error.message }));
  change(session, { preparing: session.preparing - 1 });
}

$("composer").onsubmit = submit;
$("stop").onclick = () => act({ do: "stop", turn: state.session.turn });
draft.oninput = () => keep(state.session, { text: draft.value });
draft.addEventListener("keydown", (event) => {
  const sends = matchMedia("(pointer: fine)").matches ? !event.shiftKey : event.ctrlKey || event.metaKey;
  if (event.key === "Enter" && sends && !event.isComposing) submit(event);
});
