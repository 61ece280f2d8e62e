// The open session's socket: takes the server's news into the state, and delivers actions.

import { Channel } from "./channel.js";
import { randomId } from "./dom.js";
import { change, emptySession, state } from "./state.js";
import { loadKept } from "./storage.js";

const ARMING_MS = 400; // a tap meant for what was there before must not hit what replaced it
const OVERDUE_MS = 800;
const GIVE_UP_MS = 60000; // a later answer or stop could surprise
// These are safe to repeat on a new socket, and it matters that they arrive.
export const REPEATED = { answer: "Your answer", stop: "Stop", take_back: "Take back", pick: "Your choice" };

// Each listener may have `query(session)`, `news(session, news)` and `reply(session, action, error)`.
const listeners = [];
let channel = null;
let armingTimer = 0;

export function listen(listener) {
  listeners.push(listener);
}

export function openSession(agent, id) {
  const session = emptySession(agent, id);
  change(state, { session });
  loadKept(session);
  channel = new Channel(session, {
    query: () => Object.assign({ agent, session: id }, ...listeners.map((each) => each.query?.(session))),
    receive: (news) => receive(session, news),
    awaitsReply: () => session.pending.length > 0,
  });
  channel.open();
}

export function closeSession() {
  const [unconfirmed] = state.session?.pending.filter(({ action }) => REPEATED[action.do]) ?? [];
  if (unconfirmed) change(state, { warning: notConfirmed(unconfirmed.action) });
  channel?.close();
  channel = null;
  change(state, { session: null });
}

export function redialSession() {
  if (!state.session) return;
  loadKept(state.session);
  channel.open();
}

export function act(details) {
  const { session } = state;
  const entry = { action: { id: randomId(), ...details }, since: Date.now(), overdue: false };
  change(session, { pending: [...session.pending, entry], problem: "", rejected: null });
  if (session.live) channel.send(entry.action);
  setTimeout(() => change(entry, { overdue: true }), OVERDUE_MS);
  setTimeout(() => giveUpOnOld(session), GIVE_UP_MS + OVERDUE_MS);
}

export function isPending(session, kind, matches = () => true) {
  return session.pending.some(({ action }) => action.do === kind && matches(action));
}

function notConfirmed(action) {
  return `${REPEATED[action.do]} may not have reached the server. Check the session, and try again.`;
}

function giveUpOnOld(session) {
  const old = session.pending.filter(({ action, since }) => REPEATED[action.do] && Date.now() - since >= GIVE_UP_MS);
  if (!old.length) return;
  change(session, { pending: session.pending.filter((entry) => !old.includes(entry)), problem: notConfirmed(old[0].action) });
}

function controls(session) {
  return JSON.stringify([session.turn, [...session.questions, ...session.queued].map(([key]) => key)]);
}

function receive(session, news) {
  const { rows, replaces, replies = [], fates, ...facts } = news;
  const controlsBefore = controls(session);
  change(session, facts);
  if (controls(session) !== controlsBefore) disarm(session);
  for (const { id, error } of replies) settle(session, id, error);
  if ("heading" in news && !session.live) becomeLive(session);
  for (const listener of listeners) listener.news?.(session, news);
}

function becomeLive(session) {
  giveUpOnOld(session);
  change(session, { live: true, pending: session.pending.filter(({ action }) => REPEATED[action.do]) });
  for (const { action } of session.pending) channel.send(action);
}

function settle(session, id, error) {
  const entry = session.pending.find(({ action }) => action.id === id);
  if (!entry) return;
  change(session, { pending: session.pending.filter((other) => other !== entry) });
  if (error) change(session, { problem: error });
  for (const listener of listeners) listener.reply?.(session, entry.action, error);
}

function disarm(session) {
  change(session, { armed: false });
  clearTimeout(armingTimer);
  armingTimer = setTimeout(() => change(session, { armed: true }), ARMING_MS);
}
