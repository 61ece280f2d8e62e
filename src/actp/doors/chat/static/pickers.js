// The mode and model pickers. One shows a new choice only once the agent has taken it.

import { $, element, whenChanged } from "./dom.js";
import { act, isPending } from "./session.js";
import { addView } from "./state.js";

const NAMES = ["mode", "model"];

function options({ current, choices }) {
  const isListed = choices.some(([id]) => id === current);
  const all = isListed ? choices : [[current, current], ...choices];
  return all.map(([id, name]) => element("option", { value: id }, name));
}

addView(({ session }) => {
  for (const name of NAMES) {
    const select = $(name);
    const picker = session?.pickers[name];
    select.hidden = !picker;
    if (!picker) continue;
    whenChanged(select, picker, () => select.replaceChildren(...options(picker)));
    if (select.value !== picker.current) select.value = picker.current;
    select.disabled = !session.live || isPending(session, "pick");
  }
});

// On `input`, since drawing may put the reported value back before `change` comes.
for (const name of NAMES) $(name).oninput = ({ target }) => act({ do: "pick", picker: name, value: target.value });
