"""What a person is told of a turn."""

import time

import pytest

from unbroken.launch.waits import REMIND_EVERY, Reminders
from unbroken.recovery.failures import NAME_NOT_RESOLVED, Cause, Phase, Verdict
from unbroken.status.progress import Checkpoint, Wait, notice
from unbroken.telemetry.logs import describe
from unbroken.telemetry.record import AttemptRecord, Outcome, Record, Rejection, Stage
from unbroken.telemetry.words import Account, provider, was_abandoned

ANTHROPIC = "api.anthropic.com"


def failed(start, cause=Cause.STATUS, status=529, **fields):
    usual = {"age": 1, "phase": Phase.WAITING, "transient": True, "retried": True}
    return AttemptRecord(ANTHROPIC, start, cause=cause, status=status, **usual | fields)


def turn(*attempts, at=0, answered=None, **fields):
    answer = [] if answered is None else [AttemptRecord(ANTHROPIC, answered)]
    return Record("ub_1", at, "POST", attempts=[*attempts, *answer], **fields)


@pytest.mark.parametrize(
    ("attempts", "words"),
    [
        ([failed(start) for start in range(0, 180, 9)], "was overloaded for 3 minutes"),
        ([failed(0, Cause.IN_BAND, 200, code="overloaded_error")], "was overloaded for 3 minutes"),
        ([failed(150, status=429)], "was limiting your requests for 30 s"),
        ([failed(179.5, status=500)], "was answering with error 500 for a moment"),
        ([failed(0, Cause.CONNECT, None, code=NAME_NOT_RESOLVED)], "was not found on the network"),
        ([failed(0, Cause.RESET, 200, phase=Phase.THINKING)] * 2, "broke off while thinking twice"),
        ([failed(179, status=400, flaw=Verdict.EMPTY_TEXT)], "refused a flawed history"),
        ([failed(0, Cause.IDLE, 200, phase=Phase.TOOL)], "fell silent in a tool call"),
        ([failed(0, Cause.IN_BAND, 200, code="\x1b[2J$(reboot)")], "was answering with errors for 3 minutes"),
    ],
)
def test_a_recovery_in_plain_words(attempts, words):
    assert str(Account([turn(*attempts, answered=180)])).startswith(f"Anthropic {words}")


def test_a_turn_that_still_waits_has_waited_until_it_was_last_seen():
    waiting = turn(failed(0, status=429, age=0.01), seen=300)
    assert str(Account([waiting])) == "Anthropic was limiting your requests for 5 minutes"


def test_a_declined_websocket_does_not_read_as_a_lost_request():
    declined = turn(outcome=Outcome.REJECTED, rejection=Rejection.WEBSOCKET)
    assert describe(declined).endswith("websocket (its client goes on over HTTP)")


def test_a_long_outage_takes_one_short_line_of_the_log():
    attempts = [failed(start, status=529 if start != 90 else 500) for start in range(0, 900, 9)]
    assert describe(turn(*attempts, answered=900)).endswith(
        "101 attempts (Anthropic was overloaded for 15 minutes, Anthropic was answering with error 500 for "
        "9 s) [status 529 in waiting after 1.0s, 99 times] [status 500 in waiting after 1.0s]"
    )


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.STALE_CONNECTION}))
@pytest.mark.parametrize("phase", [Phase.WAITING, Phase.TEXT])
def test_every_cause_has_words(cause, phase):
    assert str(Account([turn(failed(0, cause, phase=phase))])).startswith("Anthropic ")


def test_routine_and_a_plain_refusal_are_no_trouble():
    stale, refused = failed(0, Cause.STALE_CONNECTION), failed(1, status=401, transient=False, retried=False)
    assert str(Account([turn(stale, refused)])) == ""


def test_turns_that_wait_together_count_the_time_once_in_whichever_order_they_end():
    spells = (500, 10), (20, 30), (0, 40), (505, 10), (100, 5)
    account = Account(turn(failed(0), at=start, answered=length) for start, length in spells)
    assert str(account) == "Anthropic was overloaded for 70 s"


def test_of_many_kinds_of_trouble_only_the_longest_and_the_commonest_are_named():
    lengths = {500: 2, 502: 40, 503: 3, 504: 30, 529: 90}
    outages = [turn(failed(0, status=status), answered=length) for status, length in lengths.items()]
    cuts = [failed(0, Cause.RESET, 200, phase=phase) for phase in (Phase.TEXT, Phase.TOOL, Phase.THINKING)]
    mishaps = [failed(0, Cause.NO_ANSWER, 200), *cuts, *cuts]
    assert str(Account([*outages, *(turn(each, answered=2) for each in mishaps)])).split(", ") == [
        "Anthropic was answering with error 502 for 40 s",
        "Anthropic was answering with error 504 for 30 s",
        "Anthropic was overloaded for 90 s",
        "Anthropic broke off in mid-answer twice",
        "Anthropic broke off in a tool call twice",
        "Anthropic broke off while thinking twice",
        "and 3 lesser troubles",
    ]


@pytest.mark.parametrize(
    ("upstream", "name"),
    [
        ("chatgpt.com", "OpenAI"),
        ("dashscope-intl.aliyuncs.com", "Alibaba Cloud"),
        ("bedrock-runtime.us-east-1.amazonaws.com/haiku", "Amazon Bedrock (haiku)"),
        ("api.anthropic.com.example.org", "api.anthropic.com.example.org"),
        ("127.0.0.1:11434", "127.0.0.1:11434"),
    ],
)
def test_an_upstream_goes_by_its_providers_name(upstream, name):
    assert provider(upstream) == name


@pytest.mark.parametrize(("stage", "abandoned"), [(Stage.WAITING, True), (Stage.THINKING, False)])
def test_a_client_that_leaves_a_working_answer_has_abandoned_no_wait(stage, abandoned):
    record = turn(failed(0), answered=5, outcome=Outcome.CLIENT_LEFT, stages=[(5, stage)])
    assert was_abandoned(record) is abandoned


def waiting(seconds, next_try=8):
    wait = Wait(ANTHROPIC, "overloaded", time.time() - seconds, next_try and time.time() + next_try)
    return Checkpoint("ub_1", "", "", Stage.BACKING_OFF, 1, None, seconds, 0, wait=wait)


def test_the_notice_names_the_longest_wait_once_that_has_lasted_10_s(monkeypatch):
    monkeypatch.setattr("time.time", lambda: time.mktime((2026, 3, 1, 14, 5, 0, 0, 0, -1)))
    assert notice([waiting(9)]) == ""
    assert notice([waiting(10)]) == "Anthropic is overloaded: waiting since 14:04:50, next try in 8 s"
    assert notice([waiting(20), waiting(90), waiting(1)]).endswith("14:03:30, next try in 8 s")
    assert notice([waiting(20, -1)]).endswith(", trying again now")
    assert notice([waiting(60, -40)]).endswith(", this try has taken 40 s")
    assert notice([waiting(60, None)]).endswith(", and it cannot be asked again")


def test_a_log_is_reminded_each_minute_and_told_of_the_end(monkeypatch):
    lines = []
    reminders = Reminders(lines.append)
    for now, text in ((0, ""), (1, "a"), (2, "b"), (1 + REMIND_EVERY, "c"), (70, ""), (71, ""), (72, "d")):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        reminders.tell(text)
    assert lines == ["a", "c", "the wait is over", "d"]
