// The conversation's rows, and the reader's place in them. Rows stay through a lost socket.

import { $, refreshed } from "./dom.js";
import { act, isPending, listen } from "./session.js";
import { change, state } from "./state.js";

const NEAR_END_PX = 60;
const PIECES = 1e6; // more than any entry has

const log = $("log");
const scroller = $("scroll");
let owner = null; // the session that the rows belong to
let seeksStart = false;

const keyOf = ([entry, piece]) => entry * PIECES + piece;
const keyAt = (node) => Number(node.dataset.key);

function claim(session) {
  if (owner === session) return;
  owner = session;
  seeksStart = false;
  log.replaceChildren();
}

function removeReplaced(rows, [from, to]) {
  const kept = new Set(rows.map(keyOf));
  for (const node of [...log.children]) {
    const key = keyAt(node);
    if (key >= keyOf(from) && (!to || key < keyOf(to)) && !kept.has(key)) node.remove();
  }
}

// From the last row to the first, since most news is about the end.
function placeRows(rows) {
  let before = log.lastElementChild;
  for (const row of [...rows].sort((a, b) => keyOf(b) - keyOf(a))) {
    const key = keyOf(row);
    while (before && keyAt(before) > key) before = before.previousElementSibling;
    const old = before && keyAt(before) === key ? before : null;
    const node = refreshed(old, key, row[2]);
    if (old) before = node;
    else if (before) before.after(node);
    else log.prepend(node);
  }
}

// Safari does not keep the place by itself when rows above it change.
function keepingPlace(work) {
  const top = scroller.getBoundingClientRect().top;
  const anchor = [...log.children].find((node) => node.getBoundingClientRect().bottom > top);
  const offset = anchor?.getBoundingClientRect().top;
  work();
  const same = anchor && log.querySelector(`:scope > [data-key="${anchor.dataset.key}"]`);
  const moved = same ? same.getBoundingClientRect().top - offset : 0;
  if (moved) scroller.scrollTop += moved;
}

listen({
  query(session) {
    claim(session);
    const first = log.firstElementChild && keyAt(log.firstElementChild);
    return first === null ? {} : { from: seeksStart ? "0.0" : `${Math.floor(first / PIECES)}.${first % PIECES}` };
  },
  news(session, { rows, replaces }) {
    if (!rows) return;
    const place = () => {
      if (replaces) removeReplaced(rows, replaces);
      placeRows(rows);
    };
    if (session.following) place();
    else keepingPlace(place);
  },
});

function isAtEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
}

// Shows a node from its top, and goes on following only if the end is still in view.
export function reveal(node) {
  scroller.scrollTop += node.getBoundingClientRect().top - scroller.getBoundingClientRect().top - 8;
  change(state.session, { following: isAtEnd() });
}

export function showPlace({ session }) {
  claim(session);
  if (!session) return;
  const hasEarlier = Boolean(log.firstElementChild) && keyAt(log.firstElementChild) > 0;
  $("history").hidden = !hasEarlier;
  $("history").disabled = !session.live || seeksStart || isPending(session, "earlier");
  $("latest").hidden = session.following;
  if (seeksStart && !hasEarlier) {
    seeksStart = false;
    scroller.scrollTop = 0;
  } else if (session.following) {
    scroller.scrollTop = scroller.scrollHeight;
  }
}

let lastTop = 0;
scroller.onscroll = () => {
  // Rows that arrive move the end away too, but only the reader scrolls up.
  const following = isAtEnd() || (state.session?.following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
  if (state.session && following !== state.session.following) change(state.session, { following });
};

$("latest").onclick = () => change(state.session, { following: true });
$("earlier").onclick = () => {
  change(state.session, { following: false });
  act({ do: "earlier" });
};
$("start").onclick = () => {
  seeksStart = true;
  change(state.session, { following: false });
  act({ do: "start" });
};
new ResizeObserver(() => change(state, {})).observe(scroller);
