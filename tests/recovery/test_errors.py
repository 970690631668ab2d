"""What a whole turn makes of a provider's errors, in every API and streamed or not."""

import json
from itertools import pairwise

import pytest
from pydantic import TypeAdapter, ValidationError

from tests.support.rig import ANSWER, MAIN_APIS
from tests.support.simulation import END, World, message, play, says
from unbroken.faults.scripts import APIS

NOT_STREAMED = {"streaming": False}


def error(status, headers=(), /, **fields):
    return message(json.dumps({"error": fields}).encode(), status, **dict(headers))


def event(api, **fields):
    name = b"event: error\n" if api in ("anthropic", "responses") else b""
    return name + b"data: %b\n\n" % json.dumps({"type": "error", "error": fields}).encode()


def in_stream(api, **fields):
    return [*says(api, ANSWER, "thinking", None), event(api, **fields), END]


def whole(api):
    return message(json.dumps(APIS[api].unstreamed(ANSWER)).encode())


@pytest.mark.parametrize("api", MAIN_APIS)
@pytest.mark.parametrize(
    "fields",
    [
        {"code": "stream_read_error"},
        {"code": "never_seen_before"},
        {"type": "invalid_request_error", "message": '{"message":"Too many requests, please wait."}'},
        {"type": "invalid_request_error", "code": "tool_use_failed", "status_code": 400},
    ],
)
def test_a_passing_fault_inside_a_200_is_rescued(api, fields):
    assert play(in_stream(api, **fields), says(api, ANSWER), api=api).result.says(ANSWER)
    played = play(error(200, **fields), whole(api), api=api, facts=NOT_STREAMED)
    assert played.result.body == whole(api)[1]


@pytest.mark.parametrize("api", MAIN_APIS)
def test_an_unknown_error_that_stays_is_shown_as_it_came_after_the_regenerations(api):
    played = play([200, event(api, code="never_seen_before"), END], api=api, retry={"wait": "5m"})
    assert (played.requests, played.result.body) == ([0] * 5, event(api, code="never_seen_before"))
    assert played.result.aborted


def test_a_call_that_groq_keeps_rejecting_is_the_clients_to_handle():
    rejection = error(400, code="tool_use_failed", failed_generation="{")
    played = play(rejection, facts=NOT_STREAMED)
    assert (played.requests, played.status, played.result.body) == ([0] * 5, 400, rejection[1])


@pytest.mark.parametrize(
    "refusal",
    [
        error(429, code="rate_limit_exceeded", message="Request too large for m on tokens per min (TPM)"),
        error(429, type="usage_not_included"),
        error(429, message="Rate limit reached on tokens per day (TPD). Please try again in 1h7m12.5s."),
        error(429, message="Tokens per day limit exceeded."),
    ],
)
def test_what_no_wait_mends_is_passed_on_at_once(refusal):
    played = play(refusal, retry={"wait": "5m"})
    assert (played.requests, played.seconds, played.status, played.result.body) == ([0], 0, 429, refusal[1])


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (502, "upstream_error", "Your input exceeds the context window of this model."),
        (500, "server_error", "Requested token count exceeds the model's maximum context length of 16384."),
        (500, "api_error", "prompt is too long: 209303 tokens > 200000 maximum"),
        (500, "upstream_error", "The input token count (1200000) exceeds the maximum number of tokens"),
        (500, "upstream_error", "<400> InternalError.Algo: Range of input length should be [1, 258048]"),
        (500, "api_error", "invalid params, context window exceeds limit (2013)"),
        (500, "api_error", "Invalid request: Your request exceeded model token limit: 262144"),
        (500, "error", "prompt token count of 131835 exceeds the limit of 128000"),
        (502, "upstream_error", "The input (40000 tokens) is longer than the model's context length"),
        (502, "upstream_error", "Please reduce the length of the messages or completion."),
    ],
)
@pytest.mark.parametrize("in_band", [False, True])
def test_too_long_a_prompt_is_not_waited_out_under_a_gateways_status(status, kind, words, in_band):
    """pi, opencode and Qwen Code go by the words, and compact."""
    fields = {"type": kind, "message": words}
    refusal = [200, event("chat", **fields), END] if in_band else error(status, **fields)
    played = play(refusal, retry={"wait": "15m"})
    assert played.seconds == 0
    assert played.result.body == refusal[1]


def test_a_context_that_other_requests_have_filled_is_waited_for():
    full = error(500, type="server_error", message="Context size has been exceeded.")
    assert play(full, says("chat", ANSWER)).result.says(ANSWER)


@pytest.mark.parametrize("prompt", ["Why am I throttled?", "Fix this:\n429 Too Many Requests"])
@pytest.mark.parametrize("form", [str, lambda invalid: str(invalid.errors())], ids=["text", "list"])
def test_a_400_that_quotes_a_prompt_about_rate_limits_is_no_rate_limit(prompt, form):
    """vLLM passes on pydantic's words, which hold the input."""
    with pytest.raises(ValidationError) as invalid:
        TypeAdapter(dict).validate_python(prompt)
    played = play(error(400, type="BadRequestError", message=form(invalid.value)), retry={"wait": "15m"})
    assert played.seconds == 0


def test_a_request_that_is_too_large_for_one_limit_may_fit_the_next_upstream():
    refusal = error(429, message="Request too large for m on tokens per min (TPM)")
    assert play(refusal, says("chat", ANSWER), upstreams=2).requests == [0, 1]


@pytest.mark.parametrize("code", ["bio_policy", "misalignment_policy_violation", "cyber_policy"])
def test_a_refusal_at_a_fallback_goes_no_further_even_if_listed(code):
    played = play(error(503), error(503), error(400, code=code), upstreams=3, retry_on=[400])
    assert played.requests == [0, 0, 1]


def test_a_credit_balance_that_is_too_low_is_a_quota():
    spent = error(
        400, type="invalid_request_error", message="Your credit balance is too low to access the API."
    )
    assert play(spent, says("chat", ANSWER), upstreams=2, fallback_on=["quota"]).requests == [0, 1]


@pytest.mark.parametrize(
    "limited",
    [
        error(429, message="Please try again in 3 seconds."),
        error(502, {"Retry-After": "3"}),
        [200, event("chat", code="rate_limit_exceeded", message="Try again in 3s"), END],
    ],
)
def test_a_hint_is_waited_for(limited):
    assert 3 <= play(limited, says("chat", ANSWER)).record.attempts[1].start < 3.5


@pytest.mark.parametrize(
    ("agent", "failure"),
    [
        ("", error(429, {"x-ratelimit-reset-tokens": "12s"})),
        ("pi (linux)", error(502, {"Retry-After": "12"})),
    ],
)
def test_a_time_that_the_client_would_ignore_is_reached_by_doubling(agent, failure):
    attempts = World().play(*[failure] * 6, says("chat", ANSWER), agent=agent).record.attempts
    pauses = [later.start - earlier.start for earlier, later in pairwise(attempts)]
    assert pauses == pytest.approx([1, 2, 4, 5, 12, 12], rel=0.15)


def test_failures_that_named_no_time_do_not_lengthen_that_doubling():
    scripts = *[error(502)] * 6, error(502, {"Retry-After": "60"}), says("chat", ANSWER)
    *_, refused, answered = World().play(*scripts, agent="pi (linux)").record.attempts
    assert answered.start - refused.start < 4.5


def test_a_short_time_in_words_wins_over_that_of_a_whole_refill():
    limited = error(429, {"x-ratelimit-reset-tokens": "58s"}, message="Please try again in 200ms.")
    assert play(limited, says("chat", ANSWER)).record.attempts[1].start < 0.5


@pytest.mark.parametrize(
    ("failure", "listed"),
    [
        (error(404), 404),
        (error(400, type="invalid_request_error", code="Model_Busy"), "MODEL_BUSY"),
        (error(400, code=1234), 1234),
        (in_stream("chat", code="invalid_state"), "invalid_state"),
    ],
)
def test_retry_on_makes_an_error_transient(failure, listed):
    assert play(failure, says("chat", ANSWER), retry_on=["other"]).requests == [0]
    assert play(failure, says("chat", ANSWER), retry_on=[listed]).result.says(ANSWER)
    assert play(failure, retry_on=[listed], facts={"side_effects": True}).requests == [0]


@pytest.mark.parametrize(
    ("answer", "requests"),
    [
        (message(b"upstream connect error. reset reason: connection termination", 503), 1),
        (error(503, type="service_unavailable_error", message="The connection to the backend was lost."), 1),
        (error(503, code="server_is_overloaded"), 2),
        (error(503, status="UNAVAILABLE", message="The model is overloaded."), 2),
    ],
)
def test_only_the_providers_own_503_proves_that_nothing_started(answer, requests):
    assert len(play(answer, says("chat", ANSWER), facts={"side_effects": True}).requests) == requests


def test_a_407_is_final_and_names_the_proxy():
    played = play(message(b"<html>", 407), api="anthropic", retry={"wait": "5m"})
    problem = played.result.json["error"]
    assert (played.requests, played.status, problem["type"]) == ([0], 502, "api_error")
    assert "HTTP_PROXY" in problem["message"]
