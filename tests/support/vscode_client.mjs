// VS Code's own AHP client and reducers, driven by JSON-RPC lines on stdin. See ahp.py.
// Arguments: the folder that holds the package, the host's URL, and the client's name.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [folder, url, name] = process.argv.slice(2);
const load = (path) => import(pathToFileURL(`${folder}/vscode/src/vs/${path}.js`));
const { Emitter, Event } = await load("base/common/event");
const { URI } = await load("base/common/uri");
const { AgentHostProtocolClient } = await load("platform/agentHost/browser/agentHostProtocolClient");
const { StateComponents, buildDefaultChatUri } = await load(
  "platform/agentHost/common/state/sessionState",
);

const write = (message) => process.stdout.write(JSON.stringify(message) + "\n");
const nothing = () => {};

function transport() {
  const messages = new Emitter();
  const closes = new Emitter();
  let socket;
  return {
    onMessage: messages.event,
    onClose: closes.event,
    connect: () =>
      new Promise((resolve, reject) => {
        socket = new WebSocket(url);
        socket.onerror = () => reject(new Error("could not connect"));
        socket.onopen = () => {
          socket.onclose = () => closes.fire();
          resolve();
        };
        socket.onmessage = ({ data }) => {
          const message = JSON.parse(data);
          messages.fire(message);
          write({ method: "heard", params: message });
        };
      }),
    send: (message) => socket.send(JSON.stringify(message)),
    dispose() {
      if (socket) socket.onclose = socket.onmessage = null;
      if (socket?.readyState === WebSocket.OPEN) socket.close();
    },
  };
}

const client = new AgentHostProtocolClient(
  "workstation",
  transport,
  {
    clientInfo: { name },
    reconnectPolicy: { autoRestore: true, initialDelayMs: 50, maxDelayMs: 200, maxAttempts: 1000 },
  },
  { trace: nothing, debug: nothing, info: nothing, warn: console.error, error: console.error },
  { connectionClosed: nothing, grantImplicitRead: () => ({ dispose: nothing }) },
  { onDidChangeConfiguration: Event.None, getValue: nothing, inspect: () => ({}) },
  { telemetryLevel: 0 },
  { isWorkspaceTrustEnabled: () => false },
  { onDidChangeTrustedFolders: Event.None, onDidChangeTrust: Event.None, getTrustedUris: () => [] },
  {},
);

const subscriptions = new Map();

const commands = {
  connect: () => client.connect().then(() => client.defaultDirectory),
  connection: () => client.connectionState,
  root: () => client.rootState.value,
  create: async ({ provider, folders }) =>
    String(await client.createSession({ provider, workingDirectories: folders.map((f) => URI.parse(f)) })),
  list: async () =>
    (await client.listSessions()).map((entry) => ({ ...entry, session: String(entry.session) })),
  dispose: ({ session }) => client.disposeSession(URI.parse(session)),
  authenticate: (params) => client.authenticate(params),
  browse: ({ uri }) => client.resourceList(URI.parse(uri)),
  dispatch: ({ channel, action }) => client.dispatch(channel, action),
  open({ session }) {
    const chat = buildDefaultChatUri(session);
    for (const [kind, uri] of [[StateComponents.Session, session], [StateComponents.Chat, chat]]) {
      subscriptions.set(uri, client.getSubscription(kind, URI.parse(uri), "test").object);
    }
    return chat;
  },
  // What its reducers have computed, and how many of its own actions still wait for an echo.
  state({ channel }) {
    const subscription = subscriptions.get(channel);
    const error = subscription.value instanceof Error ? subscription.value.message : undefined;
    return { state: subscription.verifiedValue, pending: subscription.getPendingActions().length, error };
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  (async () => commands[method](params))().then(
    (result) => write({ id, result: result ?? null }),
    ({ code, message, data }) => write({ id, error: { code, message, data } }),
  );
}
process.exit(0);
