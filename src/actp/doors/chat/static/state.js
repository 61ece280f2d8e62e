// The page's one model. Events change it with `change`, and every view is then drawn from it.

export const state = {
  token: null,
  user: "", // whose drafts are shown
  place: new URLSearchParams(), // the address's fragment
  wide: false, // the list fits beside a session
  whyUnpaired: "",
  warning: "", // outlives the session that it is about
  device: null, // what the server says of this token
  push: { status: "checking", message: "" },
  search: "",
  list: emptyList(),
  session: null,
  folders: { path: [], names: null, more: 0 }, // the folder picker
  job: null, // the one being written; see new_job.js
};

export function emptyList() {
  return { live: false, failures: 0, ended: null, host: "", choices: "", sessions: null, older: false };
}

export function emptySession(agent, id) {
  return {
    agent,
    id,
    // The socket
    live: false, // it has shown the session as it is now
    failures: 0,
    ended: null,
    pending: [], // actions that the server has not confirmed
    // From the server
    heading: "",
    badge: ["", ""], // its words and tone
    status: "",
    questions: [],
    queued: [],
    shared: false,
    turn: null,
    has_prompt: false,
    pickers: {},
    commands: [],
    // The page's own
    kept: null, // see storage.js
    unsaved: false, // the storage has an older `kept`
    preparing: 0, // files that are being read
    changes: null, // while that dialog is open; see changes.js
    problem: "",
    rejected: null, // an answer: its question, and the reason
    wanted: "", // a question to bring into view
    armed: false, // false just after the controls have changed
    following: true, // the end stays in view
  };
}

export function screen() {
  if (state.place.has("pair") || !state.token) return "pairing";
  return state.session ? "session" : "list";
}

const views = [];
let drawing = false;

export function addView(view) {
  views.push(view);
}

export function change(part, changes) {
  Object.assign(part, changes);
  if (drawing) return;
  drawing = true;
  queueMicrotask(() => {
    drawing = false;
    for (const view of views) view(state);
  });
}
