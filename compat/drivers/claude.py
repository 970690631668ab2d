"""Prints the text that the Claude Agent SDK yields: that of whole messages, or that of deltas."""

import asyncio
import sys

from claude_agent_sdk import AssistantMessage, ClaudeAgentOptions, ResultMessage, query
from claude_agent_sdk.types import StreamEvent


async def main(partial, prompt):
    failed = False
    options = ClaudeAgentOptions(allowed_tools=["Bash"], include_partial_messages=partial)
    async for message in query(prompt=prompt, options=options):
        if isinstance(message, StreamEvent):
            print(message.event.get("delta", {}).get("text", ""), end="")
        elif isinstance(message, AssistantMessage) and not partial:
            print(*(getattr(block, "text", "") for block in message.content), end="")
        elif isinstance(message, ResultMessage):
            failed = message.is_error
    return failed


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1] == "partial", sys.argv[2])))
