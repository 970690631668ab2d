"""A streamed, asynchronous agent in each Python framework, with its defaults."""

import asyncio
import sys

from weather import lookup


async def pydantic_ai_messages(prompt):
    from pydantic_ai import Agent

    async def watch(context, events):
        """Having a handler is what makes the run stream."""
        async for _ in events:
            pass

    agent = Agent("anthropic:claude-sonnet-4-5", tools=[lookup])
    return (await agent.run(prompt, event_stream_handler=watch)).output


async def langchain_messages(prompt):
    return await _langchain("anthropic:claude-sonnet-4-5", prompt)


async def langchain_chat(prompt):
    return await _langchain("openai:scripted", prompt)


async def _langchain(model, prompt):
    from langchain.agents import create_agent

    run = create_agent(model, tools=[lookup]).astream(
        {"messages": prompt}, stream_mode=["messages", "values"]
    )
    states = [state async for mode, state in run if mode == "values"]
    return states[-1]["messages"][-1].text


async def openai_agents(prompt):
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(Agent("weather", model="scripted", tools=[function_tool(lookup)]), prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


if __name__ == "__main__":
    print(asyncio.run(globals()[sys.argv[1]](sys.argv[2])))
