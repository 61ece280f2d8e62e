"""The mode and model pickers. They show only what the agent has reported."""

from actp.acp.settings import Settings
from actp.acp.shapes import Json
from actp.errors import ActpError


def _settings(offered: Json) -> Settings:
    settings = Settings()
    settings.read(offered)
    return settings


def describe(offered: Json) -> Json:
    return {
        name: {
            "current": selector.current,
            "choices": [(choice.id, choice.name or choice.id) for choice in selector.choices],
        }
        for name, selector in _settings(offered).selectors.items()
        if selector.choices
    }


def request(offered: Json, picker: str, chosen: str) -> tuple[str, Json]:
    """The method and parameters that make a choice. Raises ActpError."""
    settings = _settings(offered)
    selector = settings.selectors.get(picker)
    if selector is None or chosen not in [choice.id for choice in selector.choices]:
        raise ActpError("The agent no longer offers that choice.")
    return settings.request(picker, chosen)
