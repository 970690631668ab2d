"""Turns in which a timer, a hold or a retry of ours could cost what the client would have had directly."""

import json

import pytest
from msgspec.structs import replace

from tests.recovery.test_errors import error
from tests.support.rig import ANSWER, CALL, TEXT_THEN_CALL, again
from tests.support.simulation import END, REFUSED, RESET, Pause, World, message, play, says
from unbroken.agents import Request, profile_for
from unbroken.faults.scripts import APIS, Reply
from unbroken.journal.advice import remedy_for
from unbroken.recovery.messages import Finish, Slept
from unbroken.recovery.rungs import Rung

CODEX = {"api": "responses", "agent": "codex_exec/1", "rung": Rung.HELD}
SDK_READ_TIMEOUT = 600


@pytest.mark.parametrize(
    ("api", "pauses", "facts"),
    [
        ("ollama", {"text": 4, "tool": SDK_READ_TIMEOUT}, {}),  # a slow lead-in, and a call that comes whole
        ("responses", {"text": SDK_READ_TIMEOUT}, {"side_effects": True}),
    ],
)
def test_a_silence_that_no_retry_can_mend_lasts_as_long_as_an_sdk_would_wait(api, pauses, facts):
    played = play(says(api, TEXT_THEN_CALL, pauses=pauses), api=api, facts=facts)
    assert (played.record.outcome, played.result.says(TEXT_THEN_CALL)) == ("ok", True)


def test_codex_gets_a_flawed_ending_when_the_network_stays_lost():
    thought = Reply("Let me think about this one.")
    played = World().play(says("responses", thought), [REFUSED], answer_due=True, **CODEX)
    heard = played.result.heard
    assert (heard.thinking, heard.complete, heard.error) == (thought.thinking, True, None)
    assert played.seconds < 1


def test_codex_keeps_its_hold_after_waiting_long_for_the_network():
    world, reply = World(), replace(TEXT_THEN_CALL, thinking="")
    once_back = [says("responses", reply, "terminal", RESET, {"tool": 30}), says("responses", again(reply))]
    played = world.play(lambda _: [REFUSED] if world.now < 700 else once_back.pop(0), **CODEX)
    assert (played.record.hold_lifted, played.record.outcome) == (None, "recovered")
    assert played.result.says(reply)


def test_a_sleep_is_no_silence_of_the_providers_even_if_bytes_come_before_the_news():
    script = says("chat", CALL, pauses={"tool": 100, "terminal": 1})
    played = play(script, happens=[(100.9, Slept(100))])
    assert played.record.outcome == "ok"
    assert max(played.record.attempts[0].silences.values(), default=0) < 2


@pytest.mark.parametrize(("room", "winner"), [("64KiB", 0), ("1MiB", 1)])
def test_a_hedge_takes_its_room_among_the_holds(room, winner):
    large = replace(again(CALL), tool=replace(CALL.tool, arguments={"text": "x" * 100_000}))
    world = World(limits={"holds_size": room}, timeouts={"hedge": "20s"})
    played = world.play(says("chat", CALL, pauses={"tool": 60}), says("chat", large))
    assert played.result.says((CALL, large)[winner])
    assert (played.record.hold_lifted, world.held.used) == (None, 0)


@pytest.mark.parametrize("call_id", ["", None, "call_0"])
def test_a_message_whose_calls_have_no_ids_of_their_own_is_an_answer(call_id):
    answer = APIS["chat"].unstreamed(replace(CALL, parallel=(CALL.tool,)))
    for call in answer["choices"][0]["message"]["tool_calls"]:
        call["id"] = call_id
        call.pop("index", None)
    played = play(message(json.dumps(answer).encode()), facts={"streaming": False})
    assert (played.requests, played.record.outcome) == ([0], "ok")


def test_a_job_whose_connection_has_stalled_goes_on_at_its_next_event():
    """The new connections are cut too, so none of them could win by completing."""
    api = APIS["responses"]
    events = [piece.data for piece in api.pieces(ANSWER)]

    def provider(request):
        if request.place is None:
            return [200, *events[:6]]
        rest = events[int(request.place.after) + 1 :]
        return [200, Pause(1), *rest[:3], RESET if rest[3:] else END]

    played = World().play(provider, api="responses", background=True, side_effects=True)
    assert played.result.says(ANSWER)
    assert played.seconds < 140


@pytest.mark.parametrize("stalls_at", ["headers", "thinking", "text", "unstreamed"])
def test_a_flawed_answer_does_not_wait_behind_a_retry_that_has_stalled(stalls_at):
    thought, streaming = Reply("Let me think about this one."), stalls_at != "unstreamed"
    if streaming:
        scripts = says("responses", thought), says("responses", ANSWER, stalls_at, None)
    else:
        scripts = message(json.dumps(APIS["responses"].unstreamed(thought)).encode()), []
    played = World().play(*scripts, api="responses", answer_due=True, streaming=streaming)
    assert played.ending == Finish(success=False)
    assert played.status == 200
    assert played.seconds < 400


def ask_while_the_breaker_is_open(fallback, when, body=None):
    """Other requests keep failing at the first upstream, which would answer this one."""
    world, ended = World(2), []
    for number in range(6):
        world.start(
            lambda request: fallback if request.upstream else message(b"{}", 500),
            then=lambda played: None,
            body=b"other %d" % number,
        )

    def script(request):
        return fallback if request.upstream else says("chat", ANSWER)

    world.at(when, lambda: world.start(script, then=ended.append, body=body))
    world.run()
    assert ended[0].requests[0] == 1
    return ended[0]


def test_a_failing_fallback_does_not_keep_a_request_from_its_own_upstream():
    played = ask_while_the_breaker_is_open(message(b"{}", 429), when=10)
    assert played.result.says(ANSWER)
    assert played.seconds < 1


def test_a_repeat_with_no_budget_left_still_reaches_its_own_upstream():
    played = ask_while_the_breaker_is_open(message(b"{}", 429), when=45.5, body=b"other 1")
    assert played.result.says(ANSWER)


def test_no_wait_is_advised_that_is_shorter_than_the_one_that_ran_out():
    world, limited = World(), message(b"{}", 429, **{"retry-after": "200"})
    first, repeat = (world.play(limited, body=b"same", **CODEX).record for _ in range(2))
    assert remedy_for(first).flag == "--wait 30m"
    assert remedy_for(repeat).flag == "a longer --wait"


async def test_thinking_that_outlasts_the_hold_of_a_signed_request_is_not_sealed():
    """The fragment would come back in a request from which we cannot remove it."""
    thinking = says("anthropic", Reply("word " * 900, "Done."))[:200]
    played = World(limits={"hold_size": 2000}).play(
        [*thinking, RESET], says("anthropic", again(ANSWER)), api="anthropic", frozen=True
    )
    assert played.record.hold_lifted == "hold_size"
    assert played.record.sealed == 0
    assert played.record.reason == "committed"


def ask_an_sdk_with_a_minute(header, flaw_takes, retry_takes):
    def taking(seconds, reply):
        return [Pause(seconds), *message(json.dumps(APIS["chat"].unstreamed(reply)).encode())]

    scripts = taking(flaw_takes, Reply("Only a thought.")), taking(retry_takes, ANSWER)
    return World().play(
        *scripts, agent=profile_for(Request({header: "60"})), answer_due=True, streaming=False
    )


@pytest.mark.parametrize("header", ["X-Stainless-Read-Timeout", "X-Stainless-Timeout"])
@pytest.mark.parametrize("seconds", [35, 53, 58])
def test_a_flawed_answer_arrives_before_the_sdks_timeout(header, seconds):
    played = ask_an_sdk_with_a_minute(header, seconds, seconds)
    assert (played.status, played.ending) == (200, Finish(success=False))
    assert played.head_at < 60
    assert ask_an_sdk_with_a_minute(header, 35, 15).record.outcome == "recovered"


@pytest.mark.parametrize("header", ["X-Stainless-Read-Timeout", "X-Stainless-Timeout"])
def test_a_stream_that_is_kept_alive_outlasts_that_timeout_for_its_retry(header):
    scripts = says("chat", Reply("Only a thought.")), says("chat", ANSWER, pauses={"thinking": 8, "text": 8})
    played = World().play(*scripts, agent=profile_for(Request({header: "12"})), answer_due=True)
    assert played.result.says(ANSWER)


@pytest.mark.parametrize(("scripts", "status"), [([error(529), error(401)], 529), ([error(401)], 401)])
def test_a_key_that_expires_during_our_retries_is_left_for_the_agent_to_renew(scripts, status):
    assert World().play(*scripts, api="anthropic", agent="pi (linux 6.1; x64)").status == status


def test_it_does_not_then_sit_out_a_pause_that_we_have_served():
    played = World().play(error(429, {"Retry-After": "12"}), error(401), agent="claude-cli/2.1.358")
    assert (played.status, played.headers.get("Retry-After")) == (429, None)
