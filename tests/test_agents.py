"""A quick part of the compatibility matrix, with real agents. `python -m compat` runs all of it."""

import subprocess
import sys

import pytest

from compat import sandbox
from tests.support.programs import ROOT, lacking

pytestmark = pytest.mark.timeout(300)


def verdicts(client, fault, *columns):
    """The command fails if a cell breaks a rule, and so if a pass owed nothing to the proxy."""
    try:
        sandbox.check()
    except sandbox.SandboxError as error:
        lacking(f"real agents ({error})")
    flags = [f"--client={client}", f"--fault={fault}", *(f"--column={column}" for column in columns)]
    done = subprocess.run(
        [sys.executable, "-m", "compat", "--jobs=1", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [line.split(maxsplit=3)[3] for line in done.stdout.splitlines()]


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini-cli", "opencode-messages"])
def test_unbroken_run_carries_an_agent_through_cut_thinking(agent):
    assert verdicts(agent, "thinking", "run") == ["pass"]


def test_a_tool_that_runs_twice_without_the_proxy_runs_once_with_it():
    assert verdicts("gemini-cli", "after-tool", "direct", "default") == ["tool ran twice", "pass"]


@pytest.mark.parametrize(
    ("client", "fault", "column"),
    [
        ("claude-code", "tool", "default"),
        ("codex", "text", "all"),
        ("langchain-chat", "tool", "default"),
        ("boto3-converse", "thinking", "default"),
        ("vercel-responses", "thinking", "default"),
    ],
)
def test_a_client_finishes_its_job(client, fault, column):
    assert verdicts(client, fault, column) == ["pass"]
