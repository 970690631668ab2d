"""Replies that end properly, and are failures all the same."""

from collections.abc import Callable

from msgspec.structs import replace

from unbroken.faults.scripts.reply import Reply

FLAWS: dict[str, Callable[[Reply], Reply]] = {
    "provider_failure": lambda reply: replace(reply, tool=None, ending="provider_failure"),
    "model_failure": lambda reply: replace(reply, tool=None, ending="model_failure"),
    "missing_call": lambda reply: replace(reply, tool=None, ending="missing_call"),
    "half_call": lambda reply: replace(reply, ending="half_call"),
    "only_thinking": lambda reply: replace(reply, text="", tool=None),
    "nothing": lambda reply: replace(reply, thinking="", text="", tool=None),
}
"""Each spoils a reply that has a call."""

_CLAIM_CALLS = ("anthropic", "chat", "interactions", "ollama", "bedrock-converse", "bedrock-anthropic")
_ARGUMENTS_AS_TEXT = ("chat", "responses")
_ARGUMENTS_IN_PIECES = ("anthropic", "interactions", "bedrock-converse", "bedrock-anthropic")


def flaws_of(api: str, streamed: bool = True) -> list[str]:
    """The keys of `FLAWS` that an API has a way to say."""
    possible = {
        "model_failure": api != "interactions",  # it sends an error for that
        "missing_call": api in _CLAIM_CALLS,
        "half_call": api in _ARGUMENTS_AS_TEXT or (streamed and api in _ARGUMENTS_IN_PIECES),
    }
    return [flaw for flaw in FLAWS if possible.get(flaw, True)]
