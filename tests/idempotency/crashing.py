"""Runs a pydantic-ai agent twice under one run's name. The first time, kill -9 ends its second tool."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import unbroken
from compat.sandbox import AGENTS
from unbroken.testing import Reply, ScriptedProvider, ToolCall

AGENT = """
import os, sys
from anthropic import AsyncAnthropic
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

def step(number: int) -> str:
    if number == 2 and sys.argv[2] == "crash":
        os.kill(os.getpid(), 9)
    return "ok"

client = AsyncAnthropic(base_url=sys.argv[1], api_key="fake", default_headers={"Unbroken-Run": "nightly"})
model = AnthropicModel("scripted", provider=AnthropicProvider(anthropic_client=client))
print(Agent(model, tools=[step]).run_sync("Go.").output)
"""

if __name__ == "__main__":
    steps = [Reply("Next.", "On I go.", ToolCall("step", {"number": n}), id=str(n)) for n in (1, 2)]
    with TemporaryDirectory() as home, ScriptedProvider(*steps, Reply(text="Done.", id="3")) as provider:
        for fate in ("crash", "finish"):
            with unbroken.serve(upstream=provider.url, journal=Path(home, "journal.db")) as proxy:
                command = [AGENTS / "python/bin/python", "-c", AGENT, proxy.url, fate]
                done = subprocess.run(
                    command, env={"HOME": home}, stdout=subprocess.PIPE, text=True, timeout=100
                )
            answer = f": {done.stdout.strip()}" if done.stdout else ""
            print(f"exit {done.returncode} after {len(provider.requests)} generations{answer}")
