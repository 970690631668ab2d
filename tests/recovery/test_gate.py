"""The rule, as scripts: each word is an event, and `|` marks one after which something leaves."""

import pytest

from unbroken.recovery import events
from unbroken.recovery.events import TEXT, THINKING, TOOL, Event
from unbroken.recovery.gate import Gate
from unbroken.recovery.policy import HOLD_ALL


def play(hold, script):
    gate, told, left, unfinished = Gate(hold), [], [], False
    for number, word in enumerate(script.replace("|", "").split()):
        labels = sum(getattr(events, name.upper()) for name in word.rstrip(".").split("+"))
        unfinished = not word.endswith(".") if labels & TOOL else unfinished
        released = gate.admit(Event(b"", labels, number), lambda unfinished=unfinished: unfinished)
        left += [event.body for event in released]
        told.append(word + "|" * bool(released))
        assert not released or left == list(range(number + 1)), "all that is ahead leaves too, in order"
    return " ".join(told), gate.committed


@pytest.mark.parametrize(
    ("hold", "script", "committed"),
    [
        (TOOL, "preamble keepalive thinking| keepalive thinking|", False),
        (TOOL, "thinking| metadata thinking tool tool. closing", False),
        (TOOL, "thinking| metadata tool. closing terminal|", True),
        (TOOL, "preamble metadata text| metadata| keepalive| thinking| closing|", True),
        (TOOL, "text| tool tool. keepalive closing terminal|", True),
        (TOOL, "tool text unknown provider_tool tool.|", True),
        (TOOL, "tool. text|", True),
        (TOOL, "text+tool.", False),
        (TOOL, "thinking+metadata", False),
        (TOOL, "metadata+text|", True),
        (0, "preamble tool| tool.|", True),
        (TEXT | TOOL, "thinking| text thinking text tool.", False),
        (TEXT | TOOL, "text provider_tool| text| tool.", True),
        (THINKING | TOOL, "thinking thinking metadata text| thinking|", True),
        (HOLD_ALL, "preamble thinking metadata text tool. closing terminal| closing|", True),
        (HOLD_ALL, "thinking unknown| text|", True),
    ],
)
def test_the_rule(hold, script, committed):
    assert play(hold, script) == (script, committed)
