"""A provider that says what it is told to and breaks where it is told to, for testing agents."""

import json
from typing import Any

from unbroken.background import BackgroundServer
from unbroken.faults.breaks import BREAKS, IN_A_BODY
from unbroken.faults.provider import TOKEN_COUNT, Act, Fault, Provider, Received
from unbroken.faults.scripts import APIS, Reply, ToolCall
from unbroken.faults.serving import serving

__all__ = ["Act", "Fault", "Reply", "ScriptedProvider", "ToolCall"]

_PLACES = ("thinking", "text", "tool")


class ScriptedProvider(BackgroundServer):
    """Serves the providers' APIs at `url`, inside a `with` or `async with` block."""

    def __init__(self, *acts: Act | Reply) -> None:
        self._provider = Provider(self._next_act)
        super().__init__(lambda: serving(self._provider.handle))
        self.play(*acts)

    def play(self, *acts: Act | Reply) -> None:
        """One for each request from now on, and the last one again after that."""
        self._acts = [_checked(act if isinstance(act, Act) else Act(act)) for act in acts] or [Act()]

    @property
    def requests(self) -> list[Any]:
        """The JSON body of each request for an answer so far."""
        return [each.json for each in self._provider.received if each.api and not each.counts_tokens]

    def _next_act(self, received: Received) -> Act:
        if received.api is None:
            body = json.dumps({"error": {"message": "unbroken: the scripted provider has no such API"}})
            return Act(status=404, body=body.encode())
        if received.counts_tokens:
            return TOKEN_COUNT
        acts = self._acts
        return acts.pop(0) if len(acts) > 1 else acts[0]


def _checked(act: Act) -> Act:
    """A mistake is better raised here than in the provider's thread."""
    fault = act.fault
    if not isinstance(act.reply, Reply):
        raise ValueError("give an Act or a Reply for each request, like Act(Reply(text='Hi'), Fault(...))")
    if fault and fault.how not in BREAKS:
        raise ValueError(f"{fault.how!r} is no way to break; use one of: {', '.join(BREAKS)}")
    if fault and fault.at == "request" and fault.how in IN_A_BODY:
        raise ValueError(f"{fault.how!r} sends events, which can only come after the headers; use 'headers'")
    parts = {piece.part for piece in APIS["chat"].pieces(act.reply)}
    places = [
        "request",
        "headers",
        *(f"{when}{part}" for part in _PLACES if part in parts for when in ("", "after_")),
    ]
    if fault and isinstance(fault.at, str) and fault.at not in places:
        raise ValueError(
            f"this reply cannot be cut at {fault.at!r}; use a number of events, or: {', '.join(places)}"
        )
    return act
