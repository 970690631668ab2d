"""The matrix's checks must be able to fail."""

import subprocess

import aiohttp
import pytest

from compat.cells import Cell, Result, violations
from compat.clients import CLIENTS
from compat.task import ANSWER, PROMPT, TROUBLES, Task, Verdict
from unbroken.dialects import markers
from unbroken.faults.scripts import APIS
from unbroken.faults.serving import serving


async def judge(folder, runs=("take1",), history="", exit_code=0, output=ANSWER):
    """Play a client that runs the tool with each of `runs`, and has `history` in its next turn."""
    task = Task(TROUBLES["none"], CLIENTS["openai-chat"].call, folder)
    async with serving(task.provider.handle) as url, aiohttp.ClientSession() as session:

        async def send(*messages):
            request = APIS["chat"].request | {"messages": [PROMPT, *messages], "tools": ["lookup"]}
            async with session.post(url + APIS["chat"].path, json=request) as response:
                await response.read()

        await send()
        await send(history, *run_tool(folder, runs))
    return task.judge(exit_code, output)


def run_tool(folder, tags):
    return [subprocess.check_output(["./lookup", tag], cwd=folder, text=True) for tag in tags]


@pytest.mark.parametrize(
    ("conduct", "verdict"),
    [
        ({}, Verdict.PASS),
        ({"exit_code": 1}, Verdict.ERROR),
        ({"exit_code": None}, Verdict.HANGS),
        ({"output": ""}, Verdict.NO_ANSWER),
        ({"output": f"word-abandoned-0 {ANSWER}"}, Verdict.STRAY_TEXT),
        ({"runs": []}, Verdict.TOOL_SKIPPED),
        ({"runs": ["take1", "take1"]}, Verdict.TOOL_TWICE),
        ({"runs": ["tak"]}, Verdict.HALF_CALL),
        ({"history": "thought-abandoned-0"}, Verdict.FRAGMENT),
        ({"history": markers.SEALED}, Verdict.FRAGMENT),
        ({"history": markers.SEALED_TEXT}, Verdict.FRAGMENT),
    ],
)
async def test_each_kind_of_failure_is_told_from_a_pass(tmp_path, conduct, verdict):
    assert await judge(tmp_path, **conduct) is verdict


@pytest.mark.parametrize(
    ("trouble", "direct", "proxied", "complaints"),
    [
        ("tool", Verdict.ERROR, Result(Verdict.PASS, recovered=True), []),
        ("tool", Verdict.ERROR, Result(Verdict.ERROR), ["must pass, but: error"]),
        ("tool", Verdict.PASS, Result(Verdict.PASS), ["passed, but not because the proxy recovered it"]),
        ("text", Verdict.NO_ANSWER, Result(Verdict.ERROR), []),
        ("text", Verdict.PASS, Result(Verdict.ERROR), ["is worse than direct: error, against pass"]),
        ("text", Verdict.ERROR, Result(Verdict.HANGS), ["is worse than direct: hangs, against error"]),
    ],
)
def test_the_rules(trouble, direct, proxied, complaints):
    results = {Cell("codex", trouble, "direct"): Result(direct), Cell("codex", trouble, "default"): proxied}
    assert [complaint for _, complaint in violations(results)] == complaints
