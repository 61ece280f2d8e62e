// The conversation's rows, and the reader's place in them. Rows stay through a lost socket.

import { $, refreshed } from "./dom.js";
import { act, isPending, listen } from "./session.js";
import { change, state } from "./state.js";

const NEAR_END_PX = 60;
const PIECES = 1e6; // more than any entry has
// The browser lays out and paints each group apart, so news costs no more in a long session.
const GROUP = '<div class="rows stack"></div>';
const GROUP_ENTRIES = 100;

const log = $("log");
const scroller = $("scroll");
let owner = null; // the session that the rows belong to
let seeksStart = false;

const keyOf = ([entry, piece]) => entry * PIECES + piece;
const keyAt = (node) => Number(node.dataset.key);
const firstRow = () => log.firstElementChild?.firstElementChild;

function claim(session) {
  if (owner === session) return;
  owner = session;
  seeksStart = false;
  log.replaceChildren();
}

function removeReplaced(rows, [from, to]) {
  const kept = new Set(rows.map(keyOf));
  for (const node of log.querySelectorAll(".rows > *")) {
    const key = keyAt(node);
    if (key >= keyOf(from) && (!to || key < keyOf(to)) && !kept.has(key)) node.remove();
  }
  for (const group of log.querySelectorAll(".rows:empty")) group.remove();
}

// `make` gets the child that has this key, if any, and returns the one that is to have it.
function placeChild(parent, key, make) {
  let before = parent.lastElementChild; // most news is about the end
  while (before && keyAt(before) > key) before = before.previousElementSibling;
  if (before && keyAt(before) === key) return make(before);
  const node = make(null);
  if (before) before.after(node);
  else parent.prepend(node);
  return node;
}

function placeRow([entry, piece, html]) {
  const key = keyOf([entry, piece]);
  const groupKey = Math.floor(entry / GROUP_ENTRIES);
  const group = placeChild(log, groupKey, (old) => refreshed(old, groupKey, GROUP));
  placeChild(group, key, (old) => refreshed(old, key, html));
}

function topRow() {
  const top = scroller.getBoundingClientRect().top;
  const firstInView = (parent) => parent && [...parent.children].find((node) => node.getBoundingClientRect().bottom > top);
  return firstInView(firstInView(log));
}

// Safari does not keep the place by itself when rows above it change.
function keepingPlace(work) {
  const anchor = topRow();
  const group = anchor?.parentElement;
  const offset = anchor?.getBoundingClientRect().top;
  work();
  const same = group?.isConnected && group.querySelector(`:scope > [data-key="${anchor.dataset.key}"]`);
  const moved = same ? same.getBoundingClientRect().top - offset : 0;
  if (moved) scroller.scrollTop += moved;
}

listen({
  query(session) {
    claim(session);
    if (!firstRow()) return {};
    const first = keyAt(firstRow());
    return { from: seeksStart ? "0.0" : `${Math.floor(first / PIECES)}.${first % PIECES}` };
  },
  news(session, { rows, replaces }) {
    if (!rows) return;
    const place = () => {
      if (replaces) removeReplaced(rows, replaces);
      for (const row of rows) placeRow(row);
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
  const hasEarlier = Boolean(firstRow()) && keyAt(firstRow()) > 0;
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
