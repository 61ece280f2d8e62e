"""The part that a link's port may take in the start of an agent process."""

from abc import ABC, abstractmethod


class StartupPort(ABC):
    """A port whose protocol can report progress and ask for credentials. Others do neither."""

    @abstractmethod
    def say(self, words: str) -> None:
        """Tell the client what the start is waiting for."""

    @abstractmethod
    async def credentials(self, names: list[str]) -> dict[str, str]:
        """The values that the client gives for those variables."""
