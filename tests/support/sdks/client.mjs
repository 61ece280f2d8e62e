// node client.mjs PACKAGES URL: the TypeScript SDK installed in PACKAGES plays the scenario of
// test_sdks.py, and prints what it saw.
import { createRequire } from "node:module";

const [packages, url] = process.argv.slice(2);
const load = createRequire(`${packages}/`);
const acp = load("@agentclientprotocol/sdk");
const headers = { Authorization: `Bearer ${process.env.TOKEN}` };
const setup = { cwd: "actp://project", mcpServers: [] };
const seen = {};
let said = "";
let onChunk = () => {};
let sessionId;

function open() {
  if (url.startsWith("http")) {
    const { createHttpStream } = load("@agentclientprotocol/sdk/experimental/http-client");
    return createHttpStream(url, { headers });
  }
  const { createWebSocketStream } = load("@agentclientprotocol/sdk/experimental/ws-client");
  return createWebSocketStream(url, { WebSocket: load("ws").WebSocket, headers });
}

async function connected(work) {
  const stream = open();
  await acp
    .client({ name: "test" })
    .onRequest("session/request_permission", ({ params }) => ({
      outcome: { outcome: "selected", optionId: params.options[0].optionId },
    }))
    .onNotification("session/update", ({ params: { update } }) => {
      if (update.sessionUpdate !== "agent_message_chunk") return;
      said += update.content.text;
      onChunk();
    })
    .connectWith(stream, async (agent) => {
      await agent.request("initialize", { protocolVersion: 1, clientCapabilities: {} });
      await work(agent);
    });
  await stream.writable.close().catch(() => {});
}

async function heard(call) {
  said = "";
  await call;
  return said;
}

const prompt = (agent, text) =>
  agent.request("session/prompt", { sessionId, prompt: [{ type: "text", text }] });

await connected(async (agent) => {
  const refused = agent.request("session/new", { ...setup, cwd: "/elsewhere" });
  seen.refused = await refused.catch((error) => error.code);
  ({ sessionId } = await agent.request("session/new", setup));
  seen.streamed = await heard(prompt(agent, "stream 200"));
  seen.permitted = await heard(prompt(agent, "permission"));
  const spoke = new Promise((resolve) => (onChunk = resolve));
  const turn = prompt(agent, "echo é\u2028!\ngate never");
  await spoke;
  await agent.notify("session/cancel", { sessionId });
  seen.cancelled = (await turn).stopReason;
});
await connected(async (agent) => {
  seen.replayed = await heard(agent.request("session/load", { sessionId, ...setup }));
});
await connected(async (agent) => {
  await agent.request("session/resume", { sessionId, ...setup });
  seen.recalled = await heard(prompt(agent, "recall"));
});
console.log(JSON.stringify(seen));
