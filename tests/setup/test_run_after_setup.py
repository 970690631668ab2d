"""`run` must keep its word for an agent whose files now name the service, which is not running here."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.support.programs import UNBROKEN
from unbroken.faults.provider import Act, Provider
from unbroken.faults.serving import serving

# Asks at the last URL on its command line, or else at the variable's.
AGENT = """
import os, re, sys, urllib.request
url = [os.environ["GOOGLE_GEMINI_BASE_URL"], *re.findall(r'http://[^"]+', " ".join(sys.argv))][-1]
urllib.request.urlopen(url + "/models")
"""
FILES = {
    "claude": (".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "@"}}'),
    "codex": (".codex/config.toml", 'openai_base_url = "@"'),
    "gemini": (".gemini/.env", "GEMINI_API_KEY=fake\nGOOGLE_GEMINI_BASE_URL=@"),
}


def run(*words, cwd):
    return subprocess.run([*UNBROKEN, "run", "--", *words], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("agent", FILES)
async def test_it_goes_through_the_runs_own_proxy_to_the_first_base_url(laptop, agent):
    laptop.install(agent, f'exec "{sys.executable}" -S "{laptop.write("agent.py", AGENT)}" "$@"')
    gateway = Provider.playing(Act())
    async with serving(gateway.handle) as url:
        laptop.write(FILES[agent][0], FILES[agent][1].replace("@", f"{url}/team"))
        laptop.point()
        done = await asyncio.to_thread(run, agent, cwd=laptop.home)
    assert (done.returncode, "unbroken: 1 request" in done.stderr) == (0, True), done.stderr
    assert [request.target for request in gateway.received] == ["/team/models"]


def test_a_projects_own_gateway_is_not_overridden(laptop):
    laptop.install("claude", 'echo "$@"')
    laptop.point()
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": "https://gw.test"}})
    project = laptop.write("project/.claude/settings.local.json", settings).parents[1]
    assert run("claude", "hi", cwd=project).stdout == "hi\n"


@pytest.mark.parametrize(
    ("exported", "between", "route"),
    [
        ("", [], "anthropic"),
        ("http://127.0.0.1:1/team", [*UNBROKEN, "run", "--"], "to-127-0-0-1-1/team"),
        ("", ["/usr/bin/env", "ANTHROPIC_BASE_URL=http://127.0.0.1:2"], "to-127-0-0-1-2"),
    ],
    ids=["no gateway", "a gateway and two runs", "a gateway set inside"],
)
def test_setup_inside_a_run_does_not_take_its_port_for_a_gateway(
    laptop, monkeypatch, exported, between, route
):
    settings = laptop.write(".claude/settings.json", "{}")
    if exported:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", exported)
    done = run(*between, *UNBROKEN, "setup", "--yes", "--no-service", cwd=laptop.home)
    assert done.returncode == 0, done.stderr
    assert json.loads(settings.read_text())["env"]["ANTHROPIC_BASE_URL"] == f"{laptop.url}/{route}"


def test_doctor_inside_a_run_says_what_it_says_outside(laptop):
    laptop.write(".claude/settings.json", "{}")
    laptop.point()
    inside = run(*UNBROKEN, "doctor", cwd=laptop.home).stdout
    assert "its settings point at /anthropic" in inside
    assert inside == laptop.run("doctor").stdout
