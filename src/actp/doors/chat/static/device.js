// Pairing, by a link or a typed code, and unpairing.

import { call, unpaired } from "./api.js";
import { $, onSubmit, say } from "./dom.js";
import { addView, change, state } from "./state.js";
import { forgetDrafts, saveIdentity } from "./storage.js";

const form = $("pair");

export async function loadDevice() {
  const { token } = state;
  const device = token && (await call("GET", "chat/device").catch(() => null));
  if (token === state.token) change(state, { device });
}

function whatStops(device) {
  const count = device?.turns ?? 0;
  if (!count) return "";
  return count === 1 ? ", and stops the turn that it is running" : `, and stops the ${count} turns that it is running`;
}

addView(({ place, token, device, whyUnpaired }) => {
  const hasLink = Boolean(place.get("pair"));
  $("code-field").hidden = hasLink;
  form.elements.code.required = !hasLink;
  $("link-words").hidden = !hasLink;
  $("code-words").hidden = hasLink;
  say($("why-unpaired"), whyUnpaired);
  const pairedAs = device ? ` as \`${device.name}\`` : "";
  say($("paired-already"), token ? `This browser is paired already${pairedAs}. Pairing again revokes that token${whatStops(device)}.` : "");
  $("keep-pairing").hidden = !token;
  say($("device"), `It is paired${pairedAs}. Unpairing revokes that token${whatStops(device)}. Drafts are deleted.`);
});

// A turn may have begun since the warning was drawn.
async function requireWarned() {
  const warned = state.device?.turns ?? 0;
  await loadDevice();
  if (state.device?.turns > warned) throw new Error("This device has a turn running, which would stop. Tap again to go on.");
}

onSubmit(form, async ({ code, device }) => {
  await requireWarned();
  const replaced = state.token;
  let paired;
  try {
    paired = await call("POST", "chat/pair", { code: state.place.get("pair") || code, device }, null);
  } catch (error) {
    if (error.isRefusal) {
      // The link is no good, so a code can be typed in its place.
      history.replaceState(null, "", "#pair=");
      change(state, { place: new URLSearchParams("pair=") });
    }
    throw error;
  }
  saveIdentity(paired.token, paired.user);
  form.reset();
  change(state, { token: null, whyUnpaired: "" });
  if (replaced) await call("DELETE", "chat/pair", undefined, replaced).catch(() => null);
  history.replaceState(null, "", "#");
  dispatchEvent(new Event("identitychange"));
});

onSubmit($("unpair"), async () => {
  await requireWarned();
  await call("DELETE", "chat/pair");
  await forgetDrafts();
  unpaired("");
});

$("open-device").addEventListener("click", () => {
  $("device-dialog").showModal();
  loadDevice();
});
form.elements.device.defaultValue = navigator.userAgent.match(/iPhone|iPad|Android/)?.[0] ?? "Browser";
