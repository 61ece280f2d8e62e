// The draft's photos and files: chosen, pasted or dropped.

import { $, element, randomId, whenChanged } from "./dom.js";
import { readFile } from "./files.js";
import { addView, change, state } from "./state.js";
import { forgetFiles, keep, saveFile } from "./storage.js";

const MOST_FILES = 10;

async function attachOne(session, file) {
  if (session.kept.files.length >= MOST_FILES) throw new Error(`A prompt can have ${MOST_FILES} files at most.`);
  const id = randomId();
  await saveFile(id, await readFile(file));
  keep(session, { files: [...session.kept.files, { id, name: file.name }] });
}

async function attach(files) {
  const { session } = state;
  const problems = [];
  change(session, { preparing: session.preparing + 1 });
  for (const file of files) await attachOne(session, file).catch((error) => problems.push(error.message));
  change(session, { preparing: session.preparing - 1, problem: [...new Set(problems)].join(" ") });
}

function detach({ id }) {
  keep(state.session, { files: state.session.kept.files.filter((file) => file.id !== id) });
  forgetFiles([{ id }]);
}

function chip(file) {
  const name = element("span", { className: "truncate" }, file.name);
  const properties = { type: "button", className: "button small", ariaLabel: `Remove ${file.name}`, onclick: () => detach(file) };
  return element("button", properties, name, "×");
}

addView(({ session }) => {
  const files = session?.kept.files ?? [];
  whenChanged($("files"), files, () => $("files").replaceChildren(...files.map(chip)));
});

function takeFiles(event, transfer) {
  if (!transfer.files.length || $("composer").hidden) return;
  event.preventDefault();
  attach([...transfer.files]);
}

$("attach").onclick = () => $("file-input").click();
$("file-input").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
$("draft").onpaste = (event) => {
  // A copy from a spreadsheet has both text and a picture of it.
  const isRichText = ["text/html", "text/plain"].every((type) => event.clipboardData.types.includes(type));
  if (!isRichText) takeFiles(event, event.clipboardData);
};
$("session").ondragover = (event) => event.preventDefault();
$("session").ondrop = (event) => takeFiles(event, event.dataTransfer);
