// A session's title and badge, and the words about its connection.

import { $, say, showHtml } from "./dom.js";
import { isPending, redialSession, REPEATED } from "./session.js";
import { addView, change, state } from "./state.js";

// Only a live socket knows what the agent is doing.
function badge(session) {
  if (session.ended) return session.ended.code === "unknown_session" ? ["Removed", "bad"] : ["Not connected", ""];
  if (!session.live) return ["Connecting", ""];
  if (isPending(session, "prompt")) return ["Sending", "info"];
  if (isPending(session, "stop")) return ["Stopping", "info"];
  if (session.queued.length && session.turn === null) return ["Starting", "info"];
  return session.badge;
}

function waitingWords(session) {
  const late = session.pending.find(({ action, overdue }) => overdue && REPEATED[action.do]);
  return late ? `${REPEATED[late.action.do]} has not reached the server yet. Still trying…` : "";
}

addView(({ session }) => {
  $("session").toggleAttribute("data-live", Boolean(session?.live));
  showHtml($("heading"), session?.heading ?? "");
  showHtml($("status"), session?.live ? session.status : "");
  if (!session) return;
  const [words, tone] = badge(session);
  say($("badge"), words);
  $("badge").className = `badge ${tone}`;
  say($("waiting"), waitingWords(session));
  say($("problem"), session.ended?.message ?? session.problem);
  $("again").hidden = !session.ended || session.ended.code === "unknown_session";
});

$("again").onclick = () => {
  change(state.session, { ended: null });
  redialSession();
};
