"""`Unbroken-Run`: a run's name and the body together act as a key."""

import subprocess
import sys

from compat import sandbox
from tests.support.programs import ROOT, lacking
from tests.support.rig import ANSWER
from unbroken.faults.provider import Act


async def test_each_turn_of_a_run_is_generated_once_for_each_run_and_credential(start):
    rig = await start(Act(ANSWER))
    run = {"Unbroken-Run": "nightly", "Idempotency-Key": "in-the-default-headers"}
    for headers, requests in [
        (run, 2),
        (run, 2),
        (run | {"Unbroken-Run": "another"}, 4),
        (run | {"Authorization": "Bearer another"}, 6),
    ]:
        for turn in ("first", "second"):
            assert (await rig.ask("chat", headers, user=turn)).says(ANSWER)
        assert rig.requests == [requests]
    assert "Unbroken-Run" not in rig.provider.received[0].headers


async def test_one_key_for_two_turns_is_pointed_to_the_header(start):
    rig = await start(Act(ANSWER))
    _, second = [await rig.ask("chat", {"Idempotency-Key": "k"}, user=turn) for turn in "ab"]
    assert (second.status, b"Unbroken-Run" in second.body) == (422, True)


def test_a_pydantic_ai_agent_that_was_killed_gets_its_finished_turns_replayed():
    try:
        sandbox.check()
    except sandbox.SandboxError as error:
        lacking(f"pydantic-ai ({error})")
    command = sandbox.offline([sys.executable, "-m", "tests.idempotency.crashing"])
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["exit -9 after 2 generations", "exit 0 after 3 generations: Done."], (
        done.stderr
    )
