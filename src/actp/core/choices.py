"""A session's mode, model and options: following them, and setting them again on a new run."""

from collections.abc import Callable
from typing import Any

from actp.core.records import Choices
from actp.wire.jsontext import Json, Members, dig, encode, objects, text, value

FIELDS = ("modes", "models", "configOptions")
SETTERS = frozenset(("session/set_mode", "session/set_model", "session/set_config_option"))

Step = tuple[str, bytes]  # a method, and its parameters but for the session


def _mode_options(offered: Json) -> list[Json]:
    options = objects(offered, "configOptions")
    return [o for o in options if o.get("id") == "mode" or o.get("category") == "mode"]


def mode_options(choices: Choices) -> set[str]:
    """The ids of the options that stand for the mode."""
    return {text(option, "id") for option in _mode_options(value(choices.offered))}


def _mode(offered: Json) -> str:
    first = next(iter(_mode_options(offered)), None)
    return text(offered, "modes", "currentModeId") or text(first, "currentValue")


def _put_mode(offered: Json, mode: str) -> None:
    if isinstance(offered.get("modes"), dict):
        offered["modes"]["currentModeId"] = mode
    for option in _mode_options(offered):
        option["currentValue"] = mode


def _mode_step(offered: Json, mode: str) -> Step:
    options = _mode_options(offered)
    if options and not offered.get("modes"):
        return "session/set_config_option", encode(
            {"configId": options[0].get("id"), "value": mode}
        )
    return "session/set_mode", encode({"modeId": mode})


def _allowed_mode(offered: Json, allows: Callable[[str], bool]) -> str:
    modes = [text(mode, "id") for mode in objects(offered, "modes", "availableModes")]
    modes += [text(o, "value") for m in _mode_options(offered) for o in objects(m, "options")]
    modes.sort(key=lambda mode: mode != "default")
    return next(filter(allows, filter(None, modes)), "default")


def opened(choices: Choices, result: Members, allows: Callable[[str], bool]) -> list[Step]:
    """The requests that bring a newly opened session to `choices`, in an allowed mode.

    `result`, the agent's answer, is changed to show the session as it will be after them.
    """
    offered = {key: value(result[key]) for key in FIELDS if key in result}
    steps = [("session/set_config_option", params) for params in choices.options.values()]
    for option in objects(offered, "configOptions"):
        if params := choices.options.get(text(option, "id")):
            option["currentValue"] = dig(params, "value")
    if choices.model:
        steps.insert(0, ("session/set_model", encode({"modelId": choices.model})))
        _put_model(offered, choices.model)
    actual = _mode(offered)
    wanted = choices.mode if choices.mode and allows(choices.mode) else actual
    if wanted and not allows(wanted):
        wanted = _allowed_mode(offered, allows)
    if wanted != actual or (wanted and not allows(wanted)):
        steps.append(_mode_step(offered, wanted))
        _put_mode(offered, wanted)
    if steps:
        result.update(offered)
    choices.mode = wanted
    if offered:
        choices.offered = encode(offered)
    return steps


def _put_model(offered: Json, model: str) -> None:
    if isinstance(offered.get("models"), dict):
        offered["models"]["currentModelId"] = model


def sets_mode(choices: Choices, method: str, params: Any) -> str:
    """The mode that this request switches to, if it does."""
    if method == "session/set_config_option":
        is_mode = text(params, "configId") in mode_options(choices) | {"mode"}
        return text(params, "value") if is_mode else ""
    return text(params, "modeId")


def chosen(choices: Choices, method: str, params: bytes, result: Any) -> None:
    """The agent has accepted a client's request from SETTERS."""
    mode = sets_mode(choices, method, params)
    if method == "session/set_model":
        choices.model = text(params, "modelId")
    elif not mode:
        choices.options.pop(text(params, "configId"), None)  # so that the latest is set last
        choices.options[text(params, "configId")] = params
    announced(choices, {"currentModeId": mode, "configOptions": dig(result, "configOptions")})


def announced(choices: Choices, update: Any) -> None:
    """Follow a `current_mode_update` or a `config_option_update`."""
    offered = value(choices.offered)
    mode = text(update, "currentModeId")
    if options := objects(update, "configOptions"):
        offered["configOptions"] = options
        mode = mode or _mode({"configOptions": options})
    if mode:
        choices.mode = mode
        _put_mode(offered, mode)
    if choices.model:
        _put_model(offered, choices.model)
    choices.offered = encode(offered)


def retreat(choices: Choices, allows: Callable[[str], bool]) -> Step:
    """The request that takes a session out of a mode that is not allowed."""
    offered = value(choices.offered)
    choices.mode = _allowed_mode(offered, allows)
    _put_mode(offered, choices.mode)
    choices.offered = encode(offered)
    return _mode_step(offered, choices.mode)
