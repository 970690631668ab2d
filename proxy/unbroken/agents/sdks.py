"""What a client's SDK can take. Those of Anthropic, OpenAI and Google name their time-outs."""

import math
import re
from functools import lru_cache

from msgspec.structs import replace

from unbroken.agents.base import Request
from unbroken.recovery.profile import UNKNOWN_CLIENTS_WAIT, Errors, Profile
from unbroken.recovery.rungs import Rung

READ_TIMEOUT = "X-Stainless-Read-Timeout"
_HEAD_TIMEOUT = "X-Stainless-Timeout"  # in JavaScript, it ends with the response's head
_GOOGLES_TIMEOUT = "X-Server-Timeout"  # sent only if the program has set one
_SHORTEST = 1.0
_SHARE_TO_WAIT = 0.8  # the rest is for the last attempt, so that the provider's error arrives in time
_SHARE_OF_SILENCE = 0.9
_SHARE_TO_PAUSE = 1 / 3  # after a pause of its own, the SDK has its whole time-out for the answer
_WITH_RETRIES_LEFT = ("0", "1")  # by default
# These want `data:` straight after each event: `@google/generative-ai`, `@google/genai` before 1.21,
# `@google-cloud/vertexai`, `@firebase/ai` and Google's SDK for .NET.
_is_an_older_genai = re.compile(r"genai-js/|google-genai-sdk/(0\.\d+|1\.(1?\d|20))\.\d+ gl-node/").search
_STRICT_IN_NODE = Profile(takes_keepalives=False, keepalive_limit=300.0)  # the silence that `fetch` bears
_FIREBASE = Profile(takes_keepalives=False, keepalive_limit=180.0)  # its own wait for a head
_STRICT_IN_DOTNET = Profile(takes_keepalives=False, keepalive_limit=100.0)  # `HttpClient`'s wait for a head
# Here a keep-alive is an unknown type of event. AWS's SDK for JavaScript skips it, as does botocore
# (which goes by another name). Others raise, or hand it to a program that may.
_WITHOUT_PINGS = ("bedrock-converse", "bedrock-invoke")
_is_another_aws_sdk = re.compile(r"aws-sdk-(?!js/)").search
_STRICT_ON_AWS = Profile(takes_keepalives=False, keepalive_limit=30.0)  # the read time-out of that for Java
_IN_GO = Profile(takes_empty_events=False)  # OpenAI's, and those made by the same generator


def profile_of_sdk(request: Request) -> Profile:
    headers, agent = request.headers, request.user_agent
    google = headers.get("X-Goog-Api-Client", "")
    if _is_an_older_genai(google) or ("model-builder/" in agent and "grpc-node/" in agent):
        return _STRICT_IN_NODE
    if "gl-js/" in google and "fire/" in google:
        return _FIREBASE
    if "gl-dotnet/" in google:
        return _STRICT_IN_DOTNET
    if request.api in _WITHOUT_PINGS and _is_another_aws_sdk(agent):
        return _STRICT_ON_AWS
    if headers.get("X-Stainless-Lang") == "go":
        return _IN_GO
    pauses = headers.get("X-Stainless-Retry-Count") in _WITH_RETRIES_LEFT
    for_the_head = headers.get(_HEAD_TIMEOUT) or headers.get(_GOOGLES_TIMEOUT, "")
    profile = profile_by_timeout(headers.get(READ_TIMEOUT, ""), for_the_head, pauses)
    if request.api == "anthropic" and agent.startswith("pydantic-ai/") and request.field("tools"):
        # It sends a fragment back as text with a system note, which voids the signatures of a tool's turn.
        return replace(profile, rung=Rung.WHOLE_THINKING)
    return profile


def within_its_sdk(agent: Profile, request: Request) -> Profile:
    """An agent fails on whatever the SDK in it fails on."""
    sdk = profile_of_sdk(request)
    limit = min(agent.keepalive_limit, sdk.keepalive_limit)
    return replace(agent, takes_keepalives=sdk.takes_keepalives, keepalive_limit=limit)


@lru_cache(maxsize=64)
def profile_by_timeout(for_a_read: str, for_the_head: str = "", pauses: bool = False) -> Profile:
    """`pauses` says that it would wait for a named time itself. No keep-alive covers a wait for a head."""
    read, head = _seconds(for_a_read), _seconds(for_the_head)
    return Profile(
        wait=min(UNKNOWN_CLIENTS_WAIT, _SHARE_TO_WAIT * min(read, head)),
        own_remedies=Errors(header_over=_SHARE_TO_PAUSE * min(read, head) if pauses else math.inf),
        silence_limit=_SHARE_OF_SILENCE * read,
        head_limit=_SHARE_OF_SILENCE * head,
    )


def _seconds(header: str) -> float:
    try:
        seconds = float(header)
    except ValueError:
        return math.inf
    return seconds if seconds >= _SHORTEST else math.inf
