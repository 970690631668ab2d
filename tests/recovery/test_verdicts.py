import json

import pytest

from unbroken.recovery.verdicts import judge_event, judge_response


def body(**error):
    return json.dumps({"error": error}).encode()


DAILY = body(
    code=429, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}, {"retryDelay": "9s"}]
)


@pytest.mark.parametrize(
    ("status", "headers", "content", "verdict"),
    [
        *[(status, {}, b"<html>", "transient") for status in (408, 409, 500, 502, 503, 504, 520, 524, 529)],
        *[(status, {}, b"", "permanent") for status in (400, 401, 403, 404, 413, 422, 501, 525, 526)],
        (
            429,
            {},
            body(type="rate_limit_error", details={"error_code": "ramp_limit_exceeded"}),
            "rate_limited",
        ),
        (429, {}, body(code="insufficient_quota"), "quota"),
        (429, {}, body(code="project_spend_limit_exceeded"), "quota"),
        (
            429,
            {},
            body(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            "quota",
        ),
        (429, {}, DAILY, "quota"),
        (429, {}, b"[%b]" % DAILY, "quota"),
        (402, {}, b"", "quota"),
        (402, {"retry-after": "3"}, b"", "rate_limited"),
        (424, {"x-amzn-errortype": "ModelStreamErrorException:x"}, b"{}", "transient"),
        (424, {"x-amzn-errortype": "ModelErrorException:x"}, b"{}", "permanent"),
        (400, {}, body(code="content_filter", message="context length"), "policy"),
        (400, {"x-should-retry": "true"}, b"", "transient"),
        (500, {"x-should-retry": "false"}, b"", "permanent"),
        (503, {}, b"[" * 100_000, "transient"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_statuses(status, headers, content, verdict):
    assert judge_response(status, headers, content, 0).verdict == verdict


@pytest.mark.parametrize(
    ("content", "name", "verdict"),
    [
        *[(body(type=kind), "", "transient") for kind in ("overloaded_error", "api_error", "server_error")],
        *[
            (body(code=code), "", "transient")
            for code in (502, "503", "server_is_overloaded", "vector_store_timeout")
        ],
        *[(body(code=code), "", "rate_limited") for code in (429, "rate_limit_exceeded", "slow_down")],
        (body(type="invalid_request_error", code="tool_use_failed", status_code=400), "", "permanent"),
        (body(type="InternalServerError"), "", "transient"),
        (body(code="invalid_image"), "", "permanent"),
        (b'{"type":"error","code":"server_error","message":"x"}', "", "transient"),
        (
            b'{"type":"response.failed","response":{"status":"failed","error":{"code":"invalid_prompt"}}}',
            "",
            "policy",
        ),
        (b'{"choices":[{"finish_reason":"insufficient_system_resource"}]}', "", "transient"),
        (b'{"error":"runner stopped"}', "", "transient"),
        (b"{}", "throttlingException", "rate_limited"),
        (b"{}", "modelTimeoutException", "transient"),
        (b"{}", "validationException", "permanent"),
    ],
)
def test_in_band_errors(content, name, verdict):
    assert judge_event(content, name).verdict == verdict


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "1", "retry-after-ms": "0"}, 1),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:30 GMT"}, 20),
        *[
            ({"retry-after": text}, None)
            for text in ("soon", "-1", "nan", "inf", "Thu, 01 Jan 1970 00:00:01 GMT")
        ],
    ],
)
def test_hints(headers, seconds):
    assert judge_response(429, headers, b"", unix_time=10).retry_after == seconds


def test_only_a_plain_name_is_kept_for_the_log():
    assert judge_response(400, {}, body(code="key sk-123 is\nbad"), 0).code is None
