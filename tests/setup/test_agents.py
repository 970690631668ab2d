import json
import subprocess
import sys

import pytest

from compat.sandbox import offline
from tests.support.matrix import need_agents
from tests.support.programs import ROOT


@pytest.mark.timeout(400)
def test_the_real_agents_go_through_the_proxy_to_the_gateway_that_they_used_before(tmp_path):
    need_agents()
    command = offline([sys.executable, "-m", "tests.setup.behind_a_gateway", str(tmp_path)])
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert json.loads(output.splitlines()[-1]) == {
        "answered": {name: [True, name] for name in ("claude", "codex", "gemini", "opencode")},
        "saved": {"to-127-0-0-1": 4},
    }, output
