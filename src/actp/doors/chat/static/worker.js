// The service worker: shows pushes, and acts on taps. It caches no page and handles no request.

const PAGE = new URL(registration.scope);
const WORKER_CACHE = `actp.worker:${PAGE.pathname}`;
const BUTTONS = { allow: "Allow", refuse: "Refuse" };

function notify({ title, body = "", tag, place, buttons = [] }) {
  const actions = buttons.map((action) => ({ action, title: BUTTONS[action] }));
  const icon = new URL("chat/static/icon-512.png", PAGE).href;
  return registration.showNotification(title, { body, tag, icon, actions, data: { place, body, tag } });
}

// Every push shows something: iOS ends a subscription after three that do not.
async function show(data) {
  try {
    await notify(data.json());
  } catch {
    await notify({ title: "actp has news", place: {} });
  }
}

async function answer({ place, body, tag }, choice) {
  let title = "Not answered: the server cannot be reached";
  try {
    const token = await (await (await caches.open(WORKER_CACHE)).match(new URL("chat/token", PAGE))).text();
    const request = { method: "POST", headers: { Authorization: `Bearer ${token}` }, body: JSON.stringify({ ...place, choice }) };
    const response = await fetch(new URL("chat/push/answer", PAGE), request);
    const { message } = await response.json();
    title = response.ok ? message : `Not answered: ${message}`;
    if (response.ok) place = { ...place, question: "" };
  } catch {
    // The title says so, and a tap opens the question.
  }
  await notify({ title, body, tag, place });
}

async function open(place) {
  const fragment = String(new URLSearchParams(place));
  const windows = await clients.matchAll({ type: "window", includeUncontrolled: true });
  const page = windows.find((each) => new URL(each.url).pathname === PAGE.pathname);
  if (!page) return clients.openWindow(`${PAGE}#${fragment}`);
  page.postMessage({ place: fragment });
  await page.focus().catch(() => {});
}

addEventListener("install", () => skipWaiting());
addEventListener("push", (event) => event.waitUntil(show(event.data)));
addEventListener("notificationclick", (event) => {
  const { notification, action } = event;
  notification.close();
  event.waitUntil(action ? answer(notification.data, action) : open(notification.data.place));
});
