// Notifications for this device: turning them on, testing them, and saying why they cannot work.

import { call } from "./api.js";
import { $, say } from "./dom.js";
import { addView, change, state } from "./state.js";

const WORKER_CACHE = `actp.worker:${location.pathname}`; // worker.js reads the token here
const CHANGING_ADDRESS = "This is a quick tunnel. When its address changes, pair and turn them on again.";
const STATUS_WORDS = { on: "They are on.", off: "Get one when an agent waits for you, or ends a turn unwatched." };

const show = (status, message = "") => change(state, { push: { status, message } });

function obstacle() {
  const isIos = "standalone" in navigator && navigator.maxTouchPoints > 0;
  if (!isSecureContext) return "Notifications need an https address. Turn on a tunnel, or use your own TLS proxy.";
  if (isIos && !navigator.standalone) {
    return "An iPhone or iPad has notifications only from the home screen. Tap Share, then Add to Home Screen, and pair there with the code from `actp pair`.";
  }
  if (!navigator.serviceWorker || !window.PushManager || !window.Notification) return "This browser has no Web Push, or this window is private.";
  if (Notification.permission === "denied") return "Notifications are blocked for this site. Allow them in the browser's or the phone's settings.";
  return "";
}

async function registration() {
  try {
    await navigator.serviceWorker.register("chat/worker.js", { scope: "chat" });
  } catch (error) {
    const reason = /certificate|SSL/i.test(error.message)
      ? "the browser does not trust the server's certificate. Use a tunnel, or a certificate of your own."
      : "the browser could not load the page's worker. A self-made certificate, or a login in front of the server, does that. A tunnel avoids both.";
    throw Object.assign(new Error(`Notifications cannot work at this address: ${reason}`), { isLasting: true });
  }
  return navigator.serviceWorker.ready;
}

function bytesOf(base64url) {
  return Uint8Array.from(atob(base64url.replaceAll("-", "+").replaceAll("_", "/")), (letter) => letter.charCodeAt(0));
}

// Uses the browser's subscription if it is alive and for the server's key, and otherwise makes one.
async function subscribe({ pushManager }, { key, lapsed }) {
  const wanted = bytesOf(key);
  let subscription = await pushManager.getSubscription();
  const isOurs = String(new Uint8Array(subscription?.options.applicationServerKey)) === String(wanted);
  if (subscription && (lapsed || !isOurs)) {
    await subscription.unsubscribe();
    subscription = null;
  }
  subscription ??= await pushManager.subscribe({ userVisibleOnly: true, applicationServerKey: wanted }).catch((error) => {
    throw new Error(`The browser could not reach its push service: ${error.message}`);
  });
  await (await caches.open(WORKER_CACHE)).put("chat/token", new Response(state.token));
  await call("PUT", "chat/push", subscription.toJSON());
  show("on", location.hostname.endsWith(".trycloudflare.com") ? CHANGING_ADDRESS : "");
}

// Browsers drop subscriptions, so each opening of the page renews the one that the server has.
export async function checkPush() {
  if (!state.token) return window.caches?.delete(WORKER_CACHE).catch(() => {});
  if (obstacle()) return show("unavailable", obstacle());
  try {
    const worker = await registration();
    const known = await call("GET", "chat/push");
    if (known.wanted && Notification.permission === "granted") await subscribe(worker, known);
    else show("off");
  } catch (error) {
    show(error.isLasting ? "unavailable" : "off", error.message);
  }
}

async function turnOn() {
  // First, since Safari asks only straight from a tap.
  if ((await Notification.requestPermission()) !== "granted") throw new Error(obstacle() || "Notifications were not allowed.");
  await subscribe(await registration(), await call("GET", "chat/push"));
}

async function turnOff() {
  await call("DELETE", "chat/push");
  await (await (await registration()).pushManager.getSubscription())?.unsubscribe();
  show("off");
}

async function test() {
  show("on", (await call("POST", "chat/push/test")).message);
}

function onTap(id, work) {
  $(id).onclick = () => {
    const { status } = state.push;
    work().catch((error) => show(status, error.message));
    change(state.push, { busy: true });
  };
}

addView(({ push }) => {
  say($("push-status"), STATUS_WORDS[push.status] ?? "");
  say($("push-message"), push.message);
  $("push-on").hidden = push.status !== "off";
  $("push-off").hidden = push.status !== "on";
  $("push-test").hidden = push.status !== "on";
  $("push").disabled = Boolean(push.busy);
});

onTap("push-on", turnOn);
onTap("push-off", turnOff);
onTap("push-test", test);
$("open-device").addEventListener("click", checkPush);
navigator.serviceWorker?.addEventListener("message", ({ data }) => {
  history.pushState(null, "", `#${data.place}`);
  dispatchEvent(new Event("hashchange"));
});
