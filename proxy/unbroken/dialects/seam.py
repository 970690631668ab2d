"""Where a continuation meets the text that the client already has."""

from unbroken.recovery.roles import Prefill


class Seam:
    """Drops what the upstream says again: the prefill if it echoes, and white space left out of it."""

    def __init__(self, delivered: str, prefill: Prefill) -> None:
        self._repeat = delivered if prefill.echoed else delivered[len(prefill.text) :]

    def trim(self, text: str) -> str:
        shared = min(len(text), len(self._repeat))
        same = next((i for i in range(shared) if text[i] != self._repeat[i]), shared)
        self._repeat = self._repeat[same:] if same == len(text) else ""
        return text[same:]
