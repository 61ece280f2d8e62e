// The list of sessions and its search, on a socket of their own.

import { Channel } from "./channel.js";
import { $, say, showHtml, showKeyed } from "./dom.js";
import { addView, change, emptyList, state } from "./state.js";

const TYPING_MS = 200;

let channel = null;
let typingTimer = 0;

export function followList(isShown) {
  channel?.close();
  channel = null;
  if (!isShown) return;
  const { list } = state;
  change(list, { ended: null, failures: 0 });
  channel = new Channel(list, {
    query: () => ({ search: state.search }),
    receive: (news) => change(list, { ...news, live: true }),
  });
  channel.open();
}

// Another token may be another user's.
export function forgetList() {
  $("search").value = "";
  change(state, { list: emptyList(), search: "" });
}

function footnote({ list, search }) {
  if (list.ended) return list.ended.message;
  if (search && list.sessions?.length === 0) return "No session has those words in its title, folder or agent.";
  if (!list.older) return "";
  return search ? "More sessions match. Add a word." : "Older sessions are not listed. Search finds them.";
}

addView((state) => {
  const { list, session, search } = state;
  $("host").textContent = list.host;
  showHtml($("choices"), list.choices);
  showKeyed($("sessions"), list.sessions ?? []);
  $("sessions").classList.toggle("stale", !list.live && list.failures > 0);
  for (const row of $("sessions").children) {
    const place = new URLSearchParams(row.hash.slice(1));
    const isOpen = place.get("agent") === session?.agent && place.get("session") === session?.id;
    row.ariaCurrent = isOpen ? "page" : null;
  }
  const isEmpty = list.sessions?.length === 0 && !search;
  $("no-sessions").hidden = !isEmpty;
  $("search").hidden = isEmpty && document.activeElement !== $("search");
  $("new-session").disabled = !list.choices;
  $("new-job").disabled = !list.choices;
  say($("older"), footnote(state));
});

$("search").oninput = ({ target }) => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => {
    change(state, { search: target.value.trim() });
    channel?.open();
  }, TYPING_MS);
};
