"""Reads and updates a session's mode, model and options, in ACP v1's and v2's shapes."""

from typing import Any

from msgspec.structs import replace

from actp.core.records import Choices, SetupRequest
from actp.wire.jsontext import Json, Members, dig, encode, objects, text, value

FIELDS = ("modes", "models", "configOptions")
SET_MODE = "session/set_mode"
SET_MODEL = "session/set_model"
SET_OPTION = "session/set_config_option"
SET_TITLE = "session/set_title"
SETTERS = frozenset((SET_MODE, SET_MODEL, SET_OPTION))


def option_id(option: Json) -> str:
    return text(option, "configId") or text(option, "id")  # v2, then v1


def _is_mode(option: Json) -> bool:
    return option_id(option) == "mode" or option.get("category") == "mode"


def _mode_options(offered: Any) -> list[Json]:
    return list(filter(_is_mode, objects(offered, "configOptions")))


def mode_options(choices: Choices) -> set[str]:
    """The ids of the options that stand for the mode."""
    return set(map(option_id, _mode_options(choices.offered)))


def other_options(choices: Choices) -> list[Json]:
    return [option for option in objects(choices.offered, "configOptions") if not _is_mode(option)]


def offered_modes(choices: Choices) -> list[str]:
    modes = [text(mode, "id") for mode in objects(choices.offered, "modes", "availableModes")]
    for option in _mode_options(choices.offered):
        for entry in objects(option, "options"):
            group = objects(entry, "options") or [entry]
            modes += [text(each, "value") for each in group]
    return list(filter(None, modes))


def _current_mode(offered: Json) -> str:
    option = next(iter(_mode_options(offered)), None)
    return text(offered, "modes", "currentModeId") or text(option, "currentValue")


# Requests


def option_request(option: Json, chosen: object) -> SetupRequest:
    params = {"configId": option_id(option), "value": chosen}
    if isinstance(chosen, bool):
        params["type"] = "boolean"
    elif "configId" in option:
        params["type"] = "id"  # which only v2 requires
    return SET_OPTION, encode(params)


def mode_request(choices: Choices, mode: str) -> SetupRequest:
    options = _mode_options(choices.offered)
    if options and not dig(choices.offered, "modes"):
        return option_request(options[0], mode)
    return SET_MODE, encode({"modeId": mode})


def sets_mode(choices: Choices, method: str, params: Any) -> str:
    """The mode that this request switches to, if it does."""
    if method == SET_OPTION:
        is_mode = text(params, "configId") in mode_options(choices) | {"mode"}
        return text(params, "value") if is_mode else ""
    return text(params, "modeId")


# Each of these gives the choices after something has happened


def after_opening(choices: Choices, result: Members) -> Choices:
    """The agent has opened the session, with its own defaults."""
    offered = {key: value(result[key]) for key in FIELDS if key in result}
    choices = replace(choices, mode=_current_mode(offered), restore=None)
    return replace(choices, offered=encode(offered)) if offered else choices


def after_request(choices: Choices, request: SetupRequest) -> Choices:
    """A request from SETTERS has taken effect."""
    method, params = request
    if mode := sets_mode(choices, method, params):
        return after_update(choices, {"currentModeId": mode})
    if method == SET_MODEL:
        return after_update(replace(choices, model=text(params, "modelId")), {})
    options = objects(choices.offered, "configOptions")
    for option in options:
        if option_id(option) == text(params, "configId"):
            option["currentValue"] = dig(params, "value")
    return _showing(choices, options, choices.mode)


def after_client_request(choices: Choices, request: SetupRequest, result: Any) -> Choices:
    """The same for a client's, which is sent again whenever the session is revived."""
    method, params = request
    mode = sets_mode(choices, method, params)
    if method == SET_OPTION and not mode:
        choices = _chosen(choices, text(params, "configId"), params)
    elif method == SET_MODEL:
        models = _model_options(choices)
        others = {name: item for name, item in choices.options.items() if name not in models}
        choices = replace(choices, options=others)
    update = {"currentModeId": mode, "configOptions": dig(result, "configOptions")}
    return after_agents_change(after_request(choices, request), update)


def after_agents_change(choices: Choices, update: Any) -> Choices:
    """As `after_update`, and a revival keeps what it changes, such as the model after `/model`."""
    before = {option_id(option): option.get("currentValue") for option in other_options(choices)}
    choices = after_update(choices, update)
    now = {option_id(option): option for option in other_options(choices)}
    for name, option in now.items():
        current = option.get("currentValue")
        if before.get(name, current) != current:
            choices = _chosen(choices, name, option_request(option, current)[1])
    gone = before.keys() - now.keys()  # such as an effort that the new model lacks
    kept = {name: params for name, params in choices.options.items() if name not in gone}
    return replace(choices, options=kept)


def _model_options(choices: Choices) -> set[str]:
    return {option_id(each) for each in other_options(choices) if each.get("category") == "model"}


def _chosen(choices: Choices, name: str, params: bytes) -> Choices:
    """The latest is set last, but a model first, since it decides what else is on offer."""
    others = {key: item for key, item in choices.options.items() if key != name}
    if name in _model_options(choices):
        return replace(choices, model="", options={name: params} | others)
    return replace(choices, options=others | {name: params})


def after_update(choices: Choices, update: Any) -> Choices:
    """The agent has sent a `current_mode_update` or a `config_option_update`."""
    options = objects(update, "configOptions")
    mode = text(update, "currentModeId") or _current_mode({"configOptions": options})
    return _showing(choices, options, mode or choices.mode)


def _showing(choices: Choices, options: list[Json], mode: str) -> Choices:
    offered = value(choices.offered)
    if options:
        offered["configOptions"] = options
    if mode:
        if isinstance(offered.get("modes"), dict):
            offered["modes"]["currentModeId"] = mode
        for option in _mode_options(offered):
            option["currentValue"] = mode
    if isinstance(offered.get("models"), dict) and (model := choices.model or _model_in(offered)):
        offered["models"]["currentModelId"] = model
    return replace(choices, mode=mode, offered=encode(offered))


def _model_in(offered: Json) -> str:
    """The entry of `models` that the options amount to. Codex adds the effort in brackets."""
    options = objects(offered, "configOptions")
    current = {text(option, "category"): text(option, "currentValue") for option in options}
    model = current.get("model", "")
    known = [text(entry, "modelId") for entry in objects(offered, "models", "availableModels")]
    names = (f"{model}[{current.get('thought_level')}]", model)
    return next((name for name in names if name in known), "")
