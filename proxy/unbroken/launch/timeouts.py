"""Raises an agent's own time-outs, so that it stays for a long `retry.wait`.

Only Claude Code needs it. The proxy keeps the other agents' streams alive for any length of time.
"""

import math
from collections.abc import Mapping

from unbroken.recovery.policy import AGENT_WAIT

_CLAUDE_CODE = ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", "API_TIMEOUT_MS")
_TIME_TO_ANSWER = 600.0  # the longer of their defaults, which now begins after the wait
_LONGEST_MS = 2**31 - 1  # a JavaScript timer above this fires at once


def outlasting(wait: float, environ: Mapping[str, str]) -> dict[str, str]:
    """What to change in `environ`. Any command gets it, since a script may start the agent."""
    if wait <= AGENT_WAIT:
        return {}
    needed = min(math.ceil((wait + _TIME_TO_ANSWER) * 1000), _LONGEST_MS)
    raised = {name: str(needed) for name in _CLAUDE_CODE if _number(environ.get(name, "")) < needed}
    # Its limit on a wait for headers, as by a call that is not streamed, cannot be raised past 30 minutes.
    return raised if "API_FORCE_IDLE_TIMEOUT" in environ else raised | {"API_FORCE_IDLE_TIMEOUT": "0"}


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0
