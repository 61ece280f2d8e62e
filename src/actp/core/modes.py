"""Which of an agent's modes and options are allowed.

A *refusal* is `--no` or `permissions: auto_deny`. It holds only if the agent asks before it acts,
and most agents do not as they come. So under a refusal only the modes that ask are allowed.
"""

from collections.abc import Collection

from actp.config import catalog
from actp.core.policy import Denied, Grant

# All that we can go by for an agent that neither the catalog nor its settings describe.
USUAL_ASKING_MODES = ("default", "ask", "read-only", "plan")
# The same answer, for a tool of such a kind, adds a rule for that tool and keeps the mode.
KINDS_THAT_KEEP_THE_MODE = ("execute", "fetch", "read", "search")


class ModePolicy:
    def __init__(self, grant: Grant, *, refusing: bool) -> None:
        self.refusing = refusing
        self._grant = grant
        self._agent = grant.agent
        self._preset = grant.preset

    @property
    def known_asking_modes(self) -> tuple[str, ...]:
        preset = self._preset
        return tuple(self._agent.asking_modes) or (preset.asking_modes if preset else ())

    def allows(self, mode: str) -> bool:
        if self.refusing and mode not in (self.known_asking_modes or USUAL_ASKING_MODES):
            return False
        if self._agent.allowed_modes:
            return mode in self._agent.allowed_modes
        return mode not in self._grant.unsafe_modes

    def allows_option(self, option: str, chosen: object) -> bool:
        """For an option other than the mode."""
        word = "on" if chosen is True else chosen
        if not is_unsafe_option(option, word):
            return True
        listed = option in self._agent.allowed_modes or word in self._agent.allowed_modes
        return listed and not self.refusing

    def safest(self, offered: Collection[str]) -> str:
        """The mode for a session whose own is not allowed. Raises Denied if there is none."""
        preferred = self.known_asking_modes or USUAL_ASKING_MODES
        candidates = [mode for mode in preferred if mode in offered or not offered]
        for mode in [*candidates, *offered]:
            if mode and self.allows(mode):
                return mode
        if self.refusing:
            raise self._cannot_refuse()
        return preferred[0]

    def mode_entered_by(self, answer: str, tool_kind: str, offered: Collection[str]) -> str:
        """The mode that this permission option switches the session to, if it does."""
        if answer in offered or answer in self._grant.unsafe_modes:
            return answer
        presets = [self._preset] if self._preset else catalog.PRESETS.values()
        mode = next((m for p in presets for option, m in p.mode_answers if option == answer), "")
        harmless = tool_kind in KINDS_THAT_KEEP_THE_MODE and mode not in catalog.UNSAFE_MODES
        return "" if harmless else mode

    # Each of these raises Denied

    def check(self, mode: object) -> None:
        if not isinstance(mode, str) or not self.allows(mode):
            raise self.refusal(mode)

    def check_option(self, option: object, chosen: object, mode_options: Collection[str]) -> None:
        if not isinstance(option, str):
            raise self.refusal(None)
        if option == "mode" or option in mode_options:
            self.check(chosen)
        elif not self.allows_option(option, chosen):
            raise self.refusal(chosen if chosen in catalog.UNSAFE_MODES else option)

    def check_can_ask(self) -> None:
        preset = self._preset
        if self.refusing and preset and not (self.known_asking_modes or preset.always_asks):
            raise self._cannot_refuse()

    @property
    def forbidden_commands(self) -> tuple[str, ...]:
        """Slash commands that switch permissions off, unless the owner allows that."""
        preset = self._preset
        if preset is None:
            return ()
        unsafe = {*preset.unsafe_modes, *(option for option, _ in preset.unsafe_options)}
        allowed = not self.refusing and unsafe.intersection(self._agent.allowed_modes)
        return () if allowed else preset.unsafe_commands

    def refusal(self, mode: object) -> Denied:
        if self._grant.permissions == "auto_deny":
            fix = "use a token whose `permissions` is not auto_deny"
        elif self.refusing:
            fix = "wait for the end of the turn that was started with --no"
        else:
            host = self._grant.rules.host
            fix = f"list it in `allowed_modes` of agent {self._agent.id} on {host}"
        return Denied("mode_refused", f"mode not allowed: {mode}. To use it, {fix}.", mode=mode)

    def _cannot_refuse(self) -> Denied:
        refusal = "auto_deny" if self._grant.permissions == "auto_deny" else "--no"
        return Denied(
            "mode_refused",
            f"agent {self._agent.id} has no allowed mode in which it asks before it acts, so "
            f"{refusal} would not hold. Use another agent. If this one is set up to ask, name "
            f"those modes in its `asking_modes` on {self._grant.rules.host}.",
            mode="",
        )


def is_unsafe_option(option: str, chosen: object) -> bool:
    word = "on" if chosen is True else chosen
    if not isinstance(word, str):
        return False
    return (option, word) in catalog.UNSAFE_OPTIONS or word in catalog.UNSAFE_MODES
