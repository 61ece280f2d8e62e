// HTTP calls. Every address is relative to the page, so that a proxy may put a prefix before it.

import { change, state } from "./state.js";
import { forgetToken } from "./storage.js";

export const REVOKED = "This device's token was revoked or has expired.";

export function unpaired(reason) {
  forgetToken();
  change(state, { whyUnpaired: reason });
  dispatchEvent(new Event("identitychange"));
}

export async function call(method, path, body, token = state.token) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (answer?.error === "unauthorized" && token === state.token) unpaired(REVOKED);
  if (!answer) throw new Error("The server cannot be reached. Try again.");
  if (!response.ok) throw Object.assign(new Error(answer.message), { isRefusal: true });
  return answer;
}
