"""Which requests have side effects, and which only offer a harmless hosted tool."""

import json
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from anthropic.types.beta import BetaToolUnionParam
from botocore.session import Session
from google.genai import types as genai
from openai.types.chat import ChatCompletionToolUnionParam
from openai.types.responses import ToolParam

from unbroken.dialects import DIALECTS
from unbroken.dialects.jsontext import Document

SAFE, ACTS = "safe to repeat", "acts"


def reach(api, **request):
    facts = DIALECTS[api].inspect(Document.parse(json.dumps(request).encode()), "/path")
    return ACTS if facts.side_effects else SAFE


def types_in(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    parts = get_args(annotation) or (
        [get_type_hints(annotation)["type"]] if hasattr(annotation, "__required_keys__") else []
    )
    return set().union(*map(types_in, parts))


def test_every_tool_of_the_installed_sdks_is_classified():
    """A type that we do not know has side effects. So one that is new shows up beside the MCP ones."""
    unions = {"anthropic": BetaToolUnionParam, "responses": ToolParam, "chat": ChatCompletionToolUnionParam}
    found = {
        (api, kind): reach(api, tools=[{"type": kind}]) for api in unions for kind in types_in(unions[api])
    }
    for name, field in genai.Tool.model_fields.items():
        found |= {("gemini", key): reach("gemini", tools=[{key: {}}]) for key in (name, field.alias)}
    for key in Session().get_service_model("bedrock-runtime").shape_for("Tool").members:
        found["converse", key] = reach("bedrock-converse", toolConfig={"tools": [{key: {"name": "new"}}]})
    assert len(found) > 70
    assert {tool for tool, verdict in found.items() if verdict == ACTS} == {
        ("anthropic", "mcp_toolset"),
        ("responses", "mcp"),
        ("gemini", "mcp_servers"),
        ("gemini", "mcpServers"),
        ("converse", "systemTool"),
    }


def offers(*tools, **fields):
    return {"tools": list(tools), **fields}


def defined(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


MCP, FUNCTION = {"type": "mcp"}, {"type": "function", "name": "mcp", "parameters": {"type": "mcp"}}
INTERPRETER = {"type": "code_interpreter", "container": {"type": "auto"}}
ONLINE = {"type": "container_auto", "network_policy": {"type": "allowlist"}}
CASES = [
    *[
        (api, offers({"name": "read"}, {"type": "not_yet_invented"}), ACTS)
        for api in ("anthropic", "chat", "responses", "gemini", "bedrock-anthropic", "bedrock-invoke")
    ],
    ("chat", offers({"type": "connector"}), ACTS),
    ("chat", offers(7, None, {"type": ["mcp"]}), ACTS),
    ("chat", {"mcp_servers": [{}]}, ACTS),
    ("chat", offers({"function": {"name": "mcp"}}, FUNCTION), SAFE),
    ("chat", offers({"type": "openrouter:web_search"}), SAFE),
    ("chat", offers({"googleSearch": {}}), SAFE),
    ("chat", {"web_search_options": {}}, SAFE),
    ("chat", {"tools": None, "enable_search": False}, SAFE),
    ("responses", offers({"type": "openrouter:shell", "parameters": {"environment": ONLINE}}), ACTS),
    ("responses", {"input": [{"type": "additional_tools", "tools": [MCP]}]}, ACTS),
    ("responses", {"input": ["odd", {"type": "tool_search_output", "tools": [MCP]}]}, ACTS),
    ("responses", offers({"type": "namespace", "tools": [MCP]}), ACTS),
    ("responses", offers({"type": "namespace", "tools": [FUNCTION]}), SAFE),
    ("responses", {"input": [{"role": "user", "content": json.dumps(offers(MCP))}]}, SAFE),
    ("responses", offers(INTERPRETER, input="Plot it."), SAFE),
    ("responses", offers(INTERPRETER, input=[{"type": "code_interpreter_call"}]), ACTS),
    ("responses", offers(INTERPRETER, input=[{"type": "item_reference", "id": "ci_1"}]), ACTS),
    ("responses", offers(INTERPRETER, previous_response_id="resp_1"), ACTS),
    ("responses", offers({"type": "shell", "environment": ONLINE}), ACTS),
    ("responses", offers({"type": "shell", "environment": {"type": "container_auto"}}), SAFE),
    ("responses", offers({"type": "shell"}, input=[{"type": "shell_call"}]), SAFE),
    ("responses", offers({"type": "tool_search", "execution": "client"}, {"type": "custom"}), SAFE),
    ("responses", offers(FUNCTION, {"type": "web_search"}), SAFE),
    ("anthropic", offers({"name": "Bash", "input_schema": MCP}, {"type": "bash_20250124"}), SAFE),
    ("anthropic", offers({"type": "web_search_20250305", "name": "web_search"}), SAFE),
    ("anthropic", {"messages": [{"content": "Hi"}, {"content": [defined({"type": "mcp_toolset"})]}]}, ACTS),
    (
        "anthropic",
        {"messages": [{"content": [{"type": "compaction", "tool_changes": [defined(MCP)]}]}]},
        ACTS,
    ),
    ("anthropic", {"messages": [{"content": [defined({"name": "read"})]}]}, SAFE),
    ("gemini", offers({"functionDeclarations": [MCP], "mcpServers": None, "googleSearch": None}), SAFE),
    ("gemini", offers({"functionDeclarations": [], "urlContext": {}}), SAFE),
    ("gemini", {"tools": {"bookFlights": {}}}, ACTS),
    ("bedrock-converse", {"toolConfig": offers({"toolSpec": {"name": "read"}}, {"cachePoint": {}})}, SAFE),
    ("bedrock-converse", {"toolConfig": offers({"systemTool": {"name": "nova_grounding"}})}, SAFE),
    ("bedrock-converse", {"additionalModelRequestFields": offers({"type": "mcp_toolset"})}, ACTS),
]


@pytest.mark.parametrize(("api", "fields", "expected"), CASES)
def test_a_tool_counts_wherever_it_is_declared(api, fields, expected):
    assert reach(api, **fields) == expected
