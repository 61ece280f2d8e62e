"""The mode and model pickers. They show only what the agent has reported."""

from actp.acp.settings import Selector, Settings
from actp.acp.shapes import Json
from actp.errors import ActpError

# For an agent that offers no config option: the method, and its parameter.
_SETTERS = {"mode": ("session/set_mode", "modeId"), "model": ("session/set_model", "modelId")}


def _selectors(offered: Json) -> dict[str, Selector]:
    settings = Settings()
    settings.read(offered)
    return {"mode": settings.mode, "model": settings.model}


def describe(offered: Json) -> Json:
    return {
        name: {
            "current": selector.current,
            "choices": [(choice.id, choice.name or choice.id) for choice in selector.choices],
        }
        for name, selector in _selectors(offered).items()
        if selector.choices
    }


def request(offered: Json, picker: str, chosen: str) -> tuple[str, Json]:
    """The method and parameters that make a choice. Raises ActpError."""
    selector = _selectors(offered).get(picker)
    if selector is None or chosen not in [choice.id for choice in selector.choices]:
        raise ActpError("The agent no longer offers that choice.")
    if selector.config_id:
        return "session/set_config_option", {"configId": selector.config_id, "value": chosen}
    method, parameter = _SETTERS[picker]
    return method, {parameter: chosen}
