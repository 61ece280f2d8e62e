// Offers the agent's slash commands while the draft is the start of one.

import { $, element, whenChanged } from "./dom.js";
import { addView, state } from "./state.js";
import { keep } from "./storage.js";

function matching(session) {
  const typed = session?.kept.text.match(/^\/(\S*)$/)?.[1].toLowerCase();
  if (typed === undefined) return [];
  const position = ([name]) => name.toLowerCase().indexOf(typed);
  return session.commands.filter((each) => position(each) >= 0).sort((a, b) => position(a) - position(b));
}

function choose(name) {
  keep(state.session, { text: `/${name} ` });
  $("draft").focus();
}

function entry([name, hint, description]) {
  const title = element("span", { className: "truncate" }, element("strong", {}, `/${name}`), ` ${hint}`);
  const words = element("span", { className: "truncate muted small" }, description);
  return element("button", { type: "button", className: "entry", onclick: () => choose(name) }, title, words);
}

addView(({ session }) => {
  const found = matching(session);
  $("commands").hidden = !found.length;
  whenChanged($("commands"), found, () => $("commands").replaceChildren(...found.map(entry)));
});

$("draft").addEventListener("keydown", (event) => {
  const [first] = matching(state.session);
  if (event.key !== "Tab" || event.shiftKey || !first) return;
  event.preventDefault();
  choose(first[0]);
});
