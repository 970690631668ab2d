"""What must hold at every cut position, for seeded random replies."""

import json
import random

import pytest

from tests.support.core import attempt, chunked, new_stream
from tests.support.hearing import hear
from tests.support.rig import again, stream_of
from unbroken.faults.scripts import EVERY_API, Reply, ToolCall
from unbroken.recovery.events import TEXT, THINKING, TOOL
from unbroken.recovery.failures import Cause, Problem
from unbroken.recovery.policy import HOLD_ALL, Seal
from unbroken.recovery.rule import Exposure

HOLDS = (0, TOOL, TEXT | TOOL, THINKING | TOOL, HOLD_ALL)
WORDS = ["plain", "naïve", "日本語", "\u2028", 'a"b', "{", "]", "\\", "data:", "\n\n", "🙂"]
pytestmark = [pytest.mark.parametrize("api", EVERY_API), pytest.mark.parametrize("seed", range(6))]


def random_reply(api, rng):
    def prose(chance):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 5))) if rng.random() < chance else ""

    if api == "completions":
        return Reply(text=prose(1))
    tool = ToolCall("act", {"value": prose(1)}) if rng.random() < 0.6 else None
    return Reply(prose(0.8), prose(0.5 if tool else 1), tool)


def cuts(api, reply):
    pieces = EVERY_API[api].pieces(reply)
    for position in range(len(pieces) + 1):
        yield pieces[:position], b"".join(piece.data for piece in pieces[:position])


def test_every_detector_leads_to_the_same_decision(api, seed):
    rng = random.Random(seed)
    reply = random_reply(api, rng)
    end = [piece.part for piece in EVERY_API[api].pieces(reply)].index("terminal")
    for pieces, data in cuts(api, reply):
        if len(pieces) > end and not (reply.text.strip() or reply.tool):
            break  # silence is an answer only if it ends cleanly: see test_endings.py
        for hold in HOLDS:
            endings = [(data, cause) for cause in (Cause.RESET, Cause.FIN, Cause.IDLE)]
            if not (api.endswith("anthropic") and len(pieces) == end):  # a clean end stands in for that event
                endings.append((data, Cause.EARLY_END))
            if len(pieces) <= end:  # later, an error still counts and a lost connection does not
                endings.append((data + EVERY_API[api].overload, Cause.EARLY_END))
            decisions = set()
            for sent, cause in endings:
                stream = new_stream(api, hold)
                out = attempt(stream, chunked(sent, rng), cause)
                decisions.add((out, stream.exposure, stream.failure and stream.failure.transient))
            assert len(decisions) == 1


def test_hold_all_delivers_exactly_one_attempt_wherever_the_bytes_stop(api, seed):
    rng = random.Random(seed)
    reply = random_reply(api, rng)
    first, second = stream_of(api, reply), stream_of(api, again(reply))
    for position in rng.sample(range(len(first)), 60):
        stream = new_stream(api, HOLD_ALL)
        out = attempt(stream, first[:position], Cause.RESET)
        if stream.failure is None:
            assert (hear(api, out).complete, hear(api, out).text) == (True, reply.text)
        else:
            assert (out, stream.exposure) == (b"", Exposure.NOTHING)
            assert attempt(stream, chunked(second, rng)) == second


@pytest.mark.parametrize("seal", Seal)
def test_every_turn_ends_in_one_whole_answer_or_one_loud_failure(api, seed, seal):
    reply = random_reply(api, random.Random(seed))
    calls = [json.dumps(reply.tool.arguments)] if reply.tool else []
    for sent, data in cuts(api, reply):
        for hold in HOLDS:
            stream = new_stream(api, hold, seal)
            out = attempt(stream, data, Cause.RESET)
            before = hear(api, out)
            if stream.failure is None:
                assert any(piece.part == "terminal" for piece in sent)
            elif before.text or before.calls or before.signature:
                assert stream.exposure is Exposure.COMMITTED
                heard = hear(api, out + stream.fail(Problem(502, "cut")))
                assert (heard.error, heard.complete) == ("cut", False)
                assert not (heard.calls and hold & TOOL)
                continue
            else:
                assert stream.exposure is (Exposure.THINKING if before.thinking else Exposure.NOTHING)
                out += attempt(stream, stream_of(api, again(reply)))
            heard = hear(api, out)
            assert (heard.complete, heard.error, heard.text, heard.calls) == (True, None, reply.text, calls)
