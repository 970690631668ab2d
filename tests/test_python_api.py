import logging
import re
import signal
import subprocess
import sys
import threading

import anthropic
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

import unbroken
from tests.support.programs import ROOT
from unbroken.testing import Act, Fault, Reply, ScriptedProvider

REPLY = Reply("Let me think about that.", "It is forty-two, of course.")
ASK = {"model": "scripted", "max_tokens": 99, "messages": [{"role": "user", "content": "A secret prompt"}]}


def test_a_program_that_is_not_async_is_protected_and_otherwise_left_alone(caplog):
    handlers = (
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        list(logging.root.handlers),
    )
    caplog.set_level(logging.INFO, "unbroken")
    with (
        ScriptedProvider(Act(REPLY, Fault("close", "text")), REPLY) as provider,
        unbroken.serve(upstream=provider.url, hold=["text", "tools"], journal=False) as proxy,
        anthropic.Anthropic(base_url=proxy.url, api_key="fake", max_retries=0) as client,
    ):
        with client.messages.stream(**ASK) as stream:
            assert stream.get_final_text() == REPLY.text
        assert (
            [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)],
            logging.root.handlers,
        ) == handlers
    assert [request["messages"] for request in provider.requests] == [ASK["messages"]] * 2
    assert ("recovered" in caplog.text, "secret" in caplog.text) == (True, False)
    assert "unbroken" not in [thread.name for thread in threading.enumerate()]
    Counter("the_hosts_own", "", registry=(registry := CollectorRegistry()))
    assert b"the_hosts_own_created" in generate_latest(registry)


async def test_an_async_program_with_a_file(tmp_path):
    async with ScriptedProvider(Act(status=529), REPLY) as provider:
        (tmp_path / "c.yaml").write_text(
            f"routes: {{a: '{provider.url}'}}\ndefaults: {{retry: {{backoff: 1ms}}}}"
        )
        async with (
            unbroken.serve(config=tmp_path / "c.yaml", journal=tmp_path / "j.db") as proxy,
            anthropic.AsyncAnthropic(base_url=f"{proxy.url}/a", api_key="fake", max_retries=0) as client,
        ):
            assert (await client.messages.create(**ASK)).content[1].text == REPLY.text
    assert (tmp_path / "j.db").exists()
    with pytest.raises(RuntimeError, match="only inside"):
        _ = proxy.url


@pytest.mark.parametrize("place", ["thinking", "after_thinking", "text"])
def test_a_call_that_is_not_streamed_is_cut_half_way_and_a_count_takes_no_act(place):
    with (
        ScriptedProvider(Act(REPLY, Fault("close", place)), REPLY) as provider,
        anthropic.Anthropic(base_url=provider.url, api_key="fake", max_retries=0) as client,
    ):
        assert client.messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens
        half, whole = (client.messages.with_raw_response.create(**ASK).http_response.text for _ in range(2))
    assert (half, len(provider.requests)) == (whole[: len(whole) // 2], 2)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: unbroken.serve(hold="al"), "hold: 'al' is not valid here; did you mean 'all'"),
        (lambda: unbroken.serve(upstream="api.example.com"), "upstream: is not an HTTP URL"),
        (lambda: unbroken.serve(config="/no/such.yaml"), "cannot be read"),
        (lambda: ScriptedProvider(Act(REPLY, Fault("rest", "text"))), "no way to break"),
        (lambda: ScriptedProvider(Act(REPLY, Fault("reset", "tool"))), "cannot be cut at 'tool'"),
        (lambda: ScriptedProvider(Act(REPLY, Fault("overload", "request"))), "after the headers"),
        (lambda: ScriptedProvider("Hello"), "an Act or a Reply"),
        (lambda: ScriptedProvider(Act(Fault("reset", "text"))), "an Act or a Reply"),
        (lambda: unbroken.serve(hold=False), "hold: "),
    ],
)
def test_mistakes_are_named(mistake, complaint):
    with pytest.raises(ValueError, match=complaint):
        mistake()


def test_the_manuals_example_passes_with_the_fixtures_that_come_with_the_package(tmp_path):
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())[-1]
    agent = """
import anthropic

def my_agent(base_url):
    client = anthropic.Anthropic(base_url=base_url, api_key="fake")
    ask = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "weather"}]}
    while True:
        with client.messages.stream(model="m", max_tokens=9, **ask) as stream:
            last = stream.get_final_message().content[-1]
        if last.type == "text":
            return last.text
"""
    (tmp_path / "test_agent.py").write_text(agent + example)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
