"""One recipe with its real agent. `make recipes` runs all of them."""

import subprocess
import sys

import pytest

from tests.support.matrix import need_agents
from tests.support.programs import ROOT


@pytest.mark.timeout(300)
def test_claude_code_finishes_its_job_on_bedrock_which_gets_only_what_it_knows():
    need_agents()
    command = [sys.executable, "-m", "compat.recipes", "claude-bedrock"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "claude-bedrock pass\n", done.stderr
