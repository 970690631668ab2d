import pytest

from tests.support.rig import ANSWER, again
from tests.support.simulation import Pause, World, says
from unbroken.agents import Request, profile_for


def test_a_silent_stream_is_asked_for_again_no_later_than_directly():
    agent = profile_for(Request({"User-Agent": "GeminiCLI/0.72.0"}, model="gemini-2.5-pro"))
    played = World().play([Pause(10_000)], says("chat", again(ANSWER)), agent=agent)
    assert played.record.attempts[1].start == pytest.approx(300, abs=1)
