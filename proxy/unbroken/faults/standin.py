"""What `unbroken faults` answers when it has no real provider behind it."""

from itertools import count

from unbroken.faults.injector import understood
from unbroken.faults.provider import TOKEN_COUNT, Act, Provider, Received
from unbroken.faults.scripts import Reply, ToolCall

TOOL = "unbroken_faults_demo"  # no agent has it, so none runs anything
_THOUGHT = "No model is behind this address, so a fixed answer will have to do."
_ANSWER = (
    "This is the scripted answer of unbroken faults. If you can read it to this full stop, it came whole."
)
_PACE = 0.02


def stand_in(calls_a_tool: bool) -> Provider:
    """It makes one call in a conversation, and answers once that call's result has come back."""
    numbers = count(1)

    def act(received: Received) -> Act:
        number = str(next(numbers))
        if received.api is None:
            return Act(status=404)
        if received.counts_tokens:
            return TOKEN_COUNT
        if calls_a_tool and _offers_tools(received) and TOOL not in str(received.json):
            call = ToolCall(TOOL, {"note": "A call to a tool that does not exist. " * 5}, pieces=20)
            return Act(Reply(_THOUGHT, "I will call a tool first.", call, id=number), pace=_PACE)
        return Act(Reply(_THOUGHT, _ANSWER, id=number), pace=_PACE)

    return Provider(act, keep=False)


def _offers_tools(received: Received) -> bool:
    path, _, query = received.target.partition("?")
    call = understood(path, query, received.headers.get("Content-Encoding"), received.body)
    return call is not None and call[1].offers_tools
