"""What a session has besides its turns: mode, model, commands and usage."""

from msgspec import Struct, field

from actp.acp.shapes import Json, mapping, number, objects, string
from actp.errors import ActpError

# For an agent that offers no config option: the method, and its parameter.
_SETTERS = {"mode": ("session/set_mode", "modeId"), "model": ("session/set_model", "modelId")}


class Choice(Struct):
    id: str
    name: str = ""
    description: str = ""


class Selector(Struct):
    """A mode or a model. `config_id` is empty if the agent offers it as no config option."""

    current: str = ""
    choices: list[Choice] = []
    config_id: str = ""

    def find(self, wanted: str) -> Choice | None:
        """The choice with this id, else the only one with this id or name in any letter case."""
        folded = wanted.casefold()
        exact = [choice for choice in self.choices if choice.id == wanted]
        alike = [
            each for each in self.choices if folded in (each.id.casefold(), each.name.casefold())
        ]
        found = exact or alike
        return found[0] if len(found) == 1 else None


class Command(Struct):
    name: str
    description: str = ""
    hint: str = ""


class Usage(Struct):
    """Tokens in the context window, the window's size, and the session's cost so far."""

    used: float | None = None
    size: float | None = None
    cost: float | None = None
    currency: str = ""

    def patch(self, update: Json) -> None:
        if "used" in update:
            self.used = number(update["used"])
        if "size" in update:
            self.size = number(update["size"])
        if "cost" in update:
            cost = mapping(update["cost"])
            self.cost = number(cost.get("amount"))
            self.currency = string(cost.get("currency"))


class Settings(Struct):
    mode: Selector = field(default_factory=Selector)
    model: Selector = field(default_factory=Selector)
    commands: list[Command] = []
    usage: Usage = field(default_factory=Usage)

    @property
    def selectors(self) -> dict[str, Selector]:
        return {"mode": self.mode, "model": self.model}

    def choose(self, kind: str, wanted: str) -> tuple[str, Json]:
        """As `request`, for an id or a name that a person typed. Raises ActpError with the list."""
        selector = self.selectors[kind]
        if choice := selector.find(wanted):
            return self.request(kind, choice.id)
        if not selector.choices:
            raise ActpError(f"this agent offers no choice of {kind}. Leave out --{kind}.")
        width = max(len(choice.id) for choice in selector.choices)
        rows = [f"  {each.id:<{width}}  {each.name}".rstrip() for each in selector.choices]
        raise ActpError("\n".join([f"this agent has no {kind} {wanted!r}. Choose one of:", *rows]))

    def request(self, kind: str, chosen: str) -> tuple[str, Json]:
        """The method and parameters that choose a "mode" or a "model"."""
        selector = self.selectors[kind]
        if selector.config_id:
            return "session/set_config_option", {"configId": selector.config_id, "value": chosen}
        method, parameter = _SETTERS[kind]
        return method, {parameter: chosen}

    def read(self, source: Json) -> None:
        """Take what an update, or the result of opening or configuring a session, says."""
        if modes := mapping(source.get("modes")):
            self.mode.current = string(modes.get("currentModeId"))
            self.mode.choices = _choices(objects(modes.get("availableModes")), "id")
        if models := mapping(source.get("models")):
            self.model.current = string(models.get("currentModelId"))
            self.model.choices = _choices(objects(models.get("availableModels")), "modelId")
        if isinstance(source.get("currentModeId"), str):
            self.mode.current = source["currentModeId"]
        if isinstance(source.get("availableCommands"), list):
            self.commands = [_command(entry) for entry in objects(source["availableCommands"])]
        for option in objects(source.get("configOptions")):
            if not isinstance(option.get("currentValue"), str):
                continue
            if option.get("category") == "mode":
                self.mode = _selector(option)
            elif option.get("category") == "model":
                self.model = _selector(option)


def _selector(option: Json) -> Selector:
    entries = []
    for entry in objects(option.get("options")):
        is_group = "options" in entry
        entries += objects(entry["options"]) if is_group else [entry]
    config_id = string(option.get("configId") or option.get("id"))  # ACP v2, then v1
    return Selector(option["currentValue"], _choices(entries, "value"), config_id)


def _choices(entries: list[Json], id_key: str) -> list[Choice]:
    return [
        Choice(string(entry.get(id_key)), string(entry.get("name")), _description(entry))
        for entry in entries
    ]


def _command(entry: Json) -> Command:
    hint = string(mapping(entry.get("input")).get("hint"))
    return Command(string(entry.get("name")), _description(entry), hint)


def _description(entry: Json) -> str:
    return string(entry.get("description"))
