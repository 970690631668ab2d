"""A Claude Code that has stopped discarding cut text: from the screen, or from its history."""

import json
import os
import sys
import time
import urllib.request

from tests.support.agents import CLAUDE_CODE

keeps_on_screen, in_a_terminal = sys.argv[1] == "screen", sys.stdout.isatty()
headers, fields = CLAUDE_CODE
if not in_a_terminal:
    headers["User-Agent"] = headers["User-Agent"].replace("cli)", "sdk-cli)")


def ask(history):
    body = fields | {"model": "m", "stream": True, "tools": [{"name": "Bash"}], "messages": history}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    said = ""
    for line in urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)):
        event = json.loads(line[5:]) if line.startswith(b"data:") else {}
        if event.get("type") == "message_start":
            said = "" if keeps_on_screen else said
            print("" if keeps_on_screen else "\x1b[H\x1b[2J", end="")
        print(text := event.get("delta", {}).get("text", ""), end="", flush=True)
        said += text + event.get("content_block", {}).get("name", "")
    return [*history, {"role": "assistant", "content": said}, {"role": "user", "content": "No such tool."}]


ask(ask([{"role": "user", "content": "Check the line."}]))
time.sleep(60 * in_a_terminal)
