// The agent's open questions: their cards, what was typed into them, and their answers.

import { $, fill, say, showKeyed, valuesOf } from "./dom.js";
import { reveal } from "./log.js";
import { act, isPending, listen } from "./session.js";
import { addView, change, state } from "./state.js";
import { keep } from "./storage.js";

const CLOSED = "That question was already answered or withdrawn.";

const cards = $("questions");
const isOpen = (session, key) => session.questions.some(([open]) => open === key);

listen({
  news(session, news) {
    if (!news.questions) return;
    const forms = Object.entries(session.kept.forms);
    const open = forms.filter(([key]) => isOpen(session, key));
    if (open.length < forms.length) keep(session, { forms: Object.fromEntries(open) });
    if (session.wanted && !isOpen(session, session.wanted)) change(session, { wanted: "", problem: CLOSED });
  },
  reply(session, action, error) {
    if (action.do !== "answer") return;
    if (!error) change(session, { following: true });
    else if (isOpen(session, action.question)) change(session, { problem: "", rejected: { key: action.question, error } });
  },
});

// A notification was tapped.
export function showQuestion(session, key) {
  if (session.live && !isOpen(session, key)) change(session, { problem: CLOSED });
  else change(session, { wanted: key });
}

addView(({ session }) => {
  const added = showKeyed(cards, session && !session.ended ? session.questions : []);
  for (const card of added) {
    const typed = session.kept.forms[card.dataset.key];
    if (typed) fill(card.querySelectorAll("input[name]"), typed);
  }
  for (const card of cards.querySelectorAll("form")) {
    const { key } = card.dataset;
    const isAnswered = isPending(session, "answer", (action) => action.question === key);
    card.querySelector(".answers").disabled = !session.armed || isAnswered;
    say(card.querySelector("[role=alert]"), session.rejected?.key === key ? session.rejected.error : "");
  }
  const wanted = [...cards.children].find((card) => card.dataset.key === session.wanted);
  if (wanted) change(session, { wanted: "" });
  // After the other views, which may change the room that it has.
  const card = wanted ?? (session?.following && added[0]);
  if (card) queueMicrotask(() => reveal(card));
});

cards.oninput = ({ target }) => {
  const values = valuesOf(target.form);
  for (const secret of target.form.querySelectorAll("[type=password]")) delete values[secret.name];
  keep(state.session, { forms: { ...state.session.kept.forms, [target.form.dataset.key]: values } });
};

cards.onsubmit = (event) => {
  event.preventDefault();
  const card = event.target;
  act({ do: "answer", question: card.dataset.key, choice: event.submitter.value, values: valuesOf(card) });
};
