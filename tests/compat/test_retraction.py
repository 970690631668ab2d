"""That Claude Code and Codex discard cut text is not documented, so the real programs must show it."""

import asyncio
import json
from pathlib import Path

import anthropic
import openai
import pytest

from compat.sandbox import AGENTS, NODE
from tests.support.agents import CLAUDE_CODE, CODEX_TERMINAL
from tests.support.matrix import cells, need_agents
from tests.support.programs import program
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Reply, ToolCall

pytestmark = pytest.mark.timeout(400)


def test_in_a_terminal_the_user_sees_one_answer_and_the_next_turn_carries_only_that():
    """The cuts fall in three calls that follow live text, in a bare call, and in the answer."""
    program("tmux")
    found = cells("claude-terminal codex-terminal claude-continue claude-subagent", "anywhere", "default")
    assert found == ["pass cuts=5 recovered=5 retracted=4"] * 4


def test_in_a_terminal_a_cut_lead_in_is_retracted():
    program("tmux")
    found = cells("claude-terminal codex-terminal", "lead-in", "default")
    assert found == ["pass cuts=3 recovered=3 retracted=3"] * 2


def test_programs_that_read_claude_codes_deltas_are_never_sent_text_to_take_back():
    """With retraction, each of these would print the cut lead-in and then the new one."""
    found = cells("claude-json-partial claude-sdk-ts-partial claude-sdk-py-partial", "lead-in", "default")
    assert found == ["pass cuts=3 recovered=3"] * 3


async def anthropic_helper(client, fields):
    async with client.messages.stream(**fields) as stream:
        return await stream.get_final_text()


async def anthropic_raw(client, fields):
    events = await client.messages.create(**fields, stream=True)
    return "".join([getattr(e.delta, "text", "") async for e in events if e.type == "content_block_delta"])


async def responses_helper(client, fields):
    async with client.responses.stream(model=fields["model"], input="Hello", extra_body=fields) as stream:
        return (await stream.get_final_response()).output_text


async def responses_raw(client, fields):
    events = await client.responses.create(stream=True, extra_body=fields)
    return "".join([event.delta async for event in events if event.type == "response.output_text.delta"])


async def in_python(reader, url, headers, fields):
    """The text that the program ends up with, or None if it fails loudly."""
    settings = {"api_key": "fake", "max_retries": 0, "default_headers": headers}
    if reader in (anthropic_helper, anthropic_raw):
        client = anthropic.AsyncAnthropic(base_url=url, **settings)
    else:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", **settings)
    async with client:
        try:
            return await reader(client, fields)
        except (IndexError, RuntimeError):
            return None


async def in_node(reader, url, headers, fields):
    need_agents()
    order = json.dumps({"url": url, "program": reader.__name__, "headers": headers, "fields": fields})
    process = await asyncio.create_subprocess_exec(
        *(NODE / "bin/node", Path(__file__).with_name("borrower.cjs"), order),
        env={"NODE_PATH": str(AGENTS / "node_modules")},
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate()
    return None if process.returncode else output.decode()


CUT, NEW = (
    Reply("It needs a note.", f"I will save the {name} note now.", ToolCall("save", {"note": name}), id=name)
    for name in ("first", "second")
)
OUTCOMES = {
    anthropic_helper: NEW.text,
    anthropic_raw: NEW.text,
    responses_helper: None,  # Codex's User-Agent leaves the cut thinking unclosed, which they refuse
    responses_raw: NEW.text,
}
in_each_language = pytest.mark.parametrize("language", [in_python, in_node])
at_each_cut = pytest.mark.parametrize("at", ["text", "tool"])


async def borrow(start, language, reader, at, with_the_session):
    api = reader.__name__.partition("_")[0]
    headers, session = CLAUDE_CODE if api == "anthropic" else CODEX_TERMINAL
    tool = {"input_schema": {}} if api == "anthropic" else {"type": "function", "parameters": {}}
    fields = APIS[api].request | {"tools": [{"name": "save", **tool}]} | (session if with_the_session else {})
    del fields["stream"]
    rig = await start(Act(CUT, Fault("reset", at)), Act(NEW))
    return await language(reader, rig.url, headers, fields), (await rig.record()).rung


@in_each_language
@at_each_cut
@pytest.mark.parametrize("reader", OUTCOMES)
async def test_borrowed_headers_get_the_right_answer_or_a_loud_failure(start, language, reader, at):
    assert await borrow(start, language, reader, at, with_the_session=False) == (OUTCOMES[reader], "lead_in")


@in_each_language
@pytest.mark.parametrize("reader", [responses_helper, responses_raw])
async def test_openais_sdk_is_told_from_codex_even_if_the_body_is_disguised_too(start, language, reader):
    found = await borrow(start, language, reader, "tool", with_the_session=True)
    assert found == (OUTCOMES[reader], "lead_in")


@in_each_language
@at_each_cut
async def test_anthropics_helpers_fail_loudly_if_they_pass_for_claude_code(start, language, at):
    found = await borrow(start, language, anthropic_helper, at, with_the_session=True)
    assert found == (None, "retract_message")
