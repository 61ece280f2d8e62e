// The chat page. This file goes from place to place; state.js has the model that all views draw.
// A new part of the page is a module that calls `addView`, and `listen` for a session's news.

import "./attachments.js";
import "./changes.js";
import "./commands.js";
import "./composer.js";
import { loadDevice } from "./device.js";
import { $, say, showTimes } from "./dom.js";
import "./heading.js";
import { followList, forgetList } from "./list.js";
import { showPlace } from "./log.js";
import "./new_session.js";
import "./pickers.js";
import { checkPush } from "./push.js";
import { showQuestion } from "./questions.js";
import { closeSession, openSession, redialSession } from "./session.js";
import { addView, change, screen, state } from "./state.js";
import { loadIdentity, TOKEN_KEY } from "./storage.js";

const CLOCK_MS = 30000;
const wideScreen = matchMedia("(min-width: 60rem)");

function showsList() {
  return screen() === "list" || (screen() === "session" && state.wide);
}

function go() {
  const place = new URLSearchParams(location.hash.slice(1));
  change(state, { place, wide: wideScreen.matches, warning: "" });
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const alert of document.querySelectorAll("[data-error]")) alert.hidden = true;
  const agent = place.get("agent") ?? "";
  const id = state.token && !place.has("pair") ? place.get("session") : null;
  const stays = state.session?.agent === agent && state.session?.id === id && !state.session.ended;
  if (!stays) closeSession();
  if (id && !stays) openSession(agent, id);
  if (id && place.get("question")) {
    showQuestion(state.session, place.get("question"));
    history.replaceState(null, "", `#${new URLSearchParams({ agent, session: id })}`);
  }
  if (place.has("pair")) loadDevice();
  followList(showsList());
}

// Nothing that was shown for one token stays for the next.
function changeIdentity() {
  closeSession();
  forgetList();
  change(state, { ...loadIdentity(), device: null, push: { status: "checking", message: "" } });
  go();
  checkPush();
}

function redial() {
  redialSession();
  followList(showsList());
}

addView(({ list, session, warning }) => {
  $("pairing").hidden = screen() !== "pairing";
  $("shell").hidden = screen() === "pairing";
  $("list").hidden = !showsList();
  $("session").hidden = !session;
  $("no-session").hidden = Boolean(session) || !state.wide;
  const shown = session ?? list;
  $("offline").hidden = screen() === "pairing" || shown.failures < 2 || Boolean(shown.ended);
  say($("warning"), warning);
});
addView(showPlace); // last, when everything has its height

for (const button of document.querySelectorAll("[data-closes]")) button.onclick = () => button.closest("dialog").close();
setInterval(() => showTimes(document), CLOCK_MS);
addEventListener("hashchange", go);
addEventListener("identitychange", changeIdentity);
addEventListener("storage", ({ key }) => {
  if (key === TOKEN_KEY) changeIdentity();
});
addEventListener("online", redial);
document.addEventListener("visibilitychange", redial);
wideScreen.onchange = () => {
  change(state, { wide: wideScreen.matches });
  followList(showsList());
};
changeIdentity();
