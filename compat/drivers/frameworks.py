"""A streamed, asynchronous agent in each Python framework, with its defaults."""

import asyncio
import sys
from functools import partial

from tool import save


async def _pydantic_ai(model, prompt):
    from pydantic_ai import Agent

    async def watch(context, events):
        """Having a handler is what makes the run stream."""
        async for _ in events:
            pass

    agent = Agent(model, tools=[save])
    return (await agent.run(prompt, event_stream_handler=watch)).output


async def _langchain(model, prompt, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(model, **options), tools=[save])
    run = agent.astream({"messages": prompt}, stream_mode=["messages", "values"])
    states = [state async for mode, state in run if mode == "values"]
    return states[-1]["messages"][-1].text


async def openai_agents(prompt):
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(Agent("writer", model="scripted", tools=[function_tool(save)]), prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


pydantic_ai_messages = partial(_pydantic_ai, "anthropic:scripted")
pydantic_ai_chat = partial(_pydantic_ai, "openai-chat:scripted")
pydantic_ai_responses = partial(_pydantic_ai, "openai-responses:gpt-5")
pydantic_ai_gemini = partial(_pydantic_ai, "google:gemini-2.5-pro")
langchain_messages = partial(_langchain, "anthropic:claude-sonnet-4-5")
langchain_chat = partial(_langchain, "openai:scripted")
langchain_responses = partial(_langchain, "openai:gpt-5", use_responses_api=True)

if __name__ == "__main__":
    print(asyncio.run(globals()[sys.argv[1]](sys.argv[2])))
