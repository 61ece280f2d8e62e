// A socket that redials. It keeps `live`, `failures` and `ended` in its part of the state.

import { call, REVOKED, unpaired } from "./api.js";
import { change, state } from "./state.js";

const SILENCE_MS = 12000; // the server speaks every 4 s
const REPLY_MS = 3000; // of silence after a short action
const SHORT_ACTION_CHARACTERS = 20000;
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 4000;

export class Channel {
  #socket = null;
  #timer = 0; // waits for the socket's next word, or for the next try
  #pieces = "";

  // `query` gives each dial's parameters. `receive` gets each message.
  constructor(part, { query, receive, awaitsReply = () => false }) {
    Object.assign(this, { part, query, receive, awaitsReply });
  }

  open() {
    this.close();
    // A page that nobody sees must not count as a person who could answer.
    if (this.part.ended || document.hidden) return;
    const address = new URL(`chat/socket?${new URLSearchParams(this.query())}&pieces`, location.href);
    address.protocol = address.protocol.replace("http", "ws");
    this.#socket = new WebSocket(address, ["actp.chat", `bearer.${state.token}`]);
    this.#socket.onclose = () => this.#retry();
    this.#socket.onmessage = ({ data }) => this.#read(data);
    this.#expectWithin(SILENCE_MS);
  }

  close() {
    clearTimeout(this.#timer);
    if (this.#socket) {
      Object.assign(this.#socket, { onmessage: null, onclose: null });
      this.#socket.close();
    }
    this.#socket = null;
    this.#pieces = "";
    change(this.part, { live: false });
  }

  send(action) {
    const text = JSON.stringify(action);
    this.#socket.send(text);
    this.isUploading = text.length > SHORT_ACTION_CHARACTERS;
    if (!this.isUploading) this.#expectWithin(REPLY_MS);
  }

  #expectWithin(milliseconds) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#retry(), milliseconds);
  }

  #read(data) {
    // A long message comes in pieces: "+" starts each but the last, and "=" starts that.
    if (data[0] === "+" || data[0] === "=") this.#pieces += data.slice(1);
    if (data[0] === "+") return this.#expectWithin(SILENCE_MS);
    const news = JSON.parse(this.#pieces || data);
    this.#pieces = "";
    if (news.ended?.code === "unauthorized") return unpaired(REVOKED);
    change(this.part, { failures: 0 });
    this.receive(news);
    if (news.ended) {
      change(this.part, { ended: news.ended });
      this.close();
    } else {
      const isUrgent = this.part.live && this.awaitsReply() && !this.isUploading;
      this.#expectWithin(isUrgent ? REPLY_MS : SILENCE_MS);
    }
  }

  #retry() {
    const { failures } = this.part;
    this.close();
    change(this.part, { failures: failures + 1 });
    this.#timer = setTimeout(() => this.open(), Math.min(FIRST_RETRY_MS * 2 ** failures, LONGEST_RETRY_MS));
    // A socket does not say why it was refused. This call forgets a token that is no longer valid.
    if (failures) call("GET", "api/v1/info").catch(() => {});
  }
}
