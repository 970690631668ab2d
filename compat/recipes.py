"""Runs the recipes in config/ with real agents, with a loopback server in place of each upstream.

`python -m compat.recipes [NAME…]` runs all of them, or the named ones.
"""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import aiohttp
import yaml
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from compat import sandbox
from compat.clients import CLIENTS, KEY, Launch
from compat.job import Cut, Trouble
from compat.judge import Verdict, judge
from compat.sandbox import ROOT, Sandbox
from compat.task import Task
from unbroken.faults.provider import Act, Provider, Received
from unbroken.faults.serving import serving

_LONGEST_RUN = 900
_OUTAGE = Trouble("An outage", lambda turn: [Cut("reset", "tool", 30)] * (turn == 2))
_CREDENTIALS = {
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_OPENAI_API_KEY"), KEY),
    **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true"),
    "LITELLM_MASTER_KEY": "sk-fake",
}
_POOL = {"ANTHROPIC_KEY_1": "fake-1", "ANTHROPIC_KEY_2": "fake-2"}
_ROUTES = {"claude-code": "anthropic", "codex": "openai", "gemini-cli": "gemini"}


class RecipeError(Exception):
    pass


def _require(claim: object, otherwise: str) -> None:
    if not claim:
        raise RecipeError(otherwise)


def _require_success(task: Task, exit_code: int, box: Sandbox) -> None:
    verdict = judge(task, exit_code, box.stdout)
    _require(verdict is Verdict.PASS, f"{verdict}\n{box.stdout[-2000:]}{box.stderr[-2000:]}")


def _on_loopback(recipe: str, route: str, origins: list[str]) -> str:
    """The recipe's one route, with `origins` for its upstreams' own."""
    text = (ROOT / "config" / f"{recipe}.yaml").read_text().replace("${GOOGLE_CLOUD_PROJECT}", "p")
    settings = yaml.safe_load(text.replace("${AZURE_RESOURCE}", "r"))["routes"][route]
    for upstream, origin in zip(settings["upstreams"], origins, strict=True):
        upstream["url"] = origin + URL(upstream["url"]).path
        if upstream.get("sigv4"):
            upstream["sigv4"] = "us-east-1"  # which the host no longer names
        if upstream.get("platform") == "vertex":
            upstream["headers"] = {"Authorization": f"Bearer {KEY}"}
    return json.dumps({"routes": {route: settings}})


async def _finish(box: Sandbox, launch: Launch) -> int:
    box.furnish(launch.files)
    async with box.running(launch.command, launch.environment | _CREDENTIALS | _POOL) as process:
        return await asyncio.wait_for(process.wait(), _LONGEST_RUN)


def _under_run(recipe: str, agent: str, origins: list[str], launch: Launch) -> Launch:
    run = 'exec "$0" -m unbroken run --config ~/recipe.yaml -- "$@"'
    files = launch.files | {"recipe.yaml": _on_loopback(recipe, _ROUTES[agent], origins)}
    return Launch(["sh", "-c", run, sys.executable, *launch.command], launch.environment, files)


def _box(folder: Path) -> Sandbox:
    return Sandbox(Path(mkdtemp(dir=folder)))


async def _through_an_outage(
    recipe: str, agent: str, folder: Path, gateway: Callable[[Path, str], Any] | None = None
) -> list[Received]:
    """The first upstream dies in the job's third turn, and stays down. Returns what the second was sent."""
    box, client = _box(folder), CLIENTS[agent]
    task, down = Task(_OUTAGE, 0, client.call, box.work), Provider.playing(Act(status=503))

    async def dying(request: web.BaseRequest) -> web.StreamResponse:
        return await (down if task.cuts else task.provider).handle(request)

    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(serving(dying))
        stand_in = second = await stack.enter_async_context(serving(task.provider.handle))
        if gateway:
            second = await stack.enter_async_context(gateway(folder, stand_in))
        exit_code = await _finish(box, _under_run(recipe, agent, [first, second], client.launch(first)))
    _require_success(task, exit_code, box)
    sent = [request for request in task.provider.received if stand_in.endswith(request.headers["Host"])]
    _require(len(sent) >= 3, "the second upstream did not get the last three turns")
    return sent


def _outline(request: Received) -> set[str]:
    """What a cloud may refuse: the operation, the version, beta flags and the names of fields."""
    body = request.json
    flags = body.get("anthropic_beta") or request.headers.get("anthropic-beta", "").split(",")
    parts = [part for key in ("tools", "system", "messages", "input") for part in body.get(key, ())]
    return {request.target, body.get("anthropic_version", ""), *flags, *body, *(k for p in parts for k in p)}


async def _on_a_cloud(recipe: str, agent: str, own_way: Callable[[str], Launch], folder: Path) -> None:
    """The cloud must get nothing from the proxy that the agent, set up for that cloud, would not send."""
    sent = await _through_an_outage(recipe, agent, folder)
    box = _box(folder)
    task = Task(Trouble("None"), 0, CLIENTS[agent].call, box.work)
    async with serving(task.provider.handle) as url:
        await _finish(box, own_way(url))
    usual = {word for request in task.provider.received if request.api for word in _outline(request)}
    unusual = {word for request in sent for word in _outline(request)} - usual
    _require(not unusual, f"the agent itself would not send {sorted(unusual)}")


def _claude_on(cloud: str, url: str) -> Launch:
    launch = CLIENTS["claude-code"].launch(url)
    variables = {
        f"CLAUDE_CODE_USE_{cloud}": "1",
        f"CLAUDE_CODE_SKIP_{cloud}_AUTH": "1",
        "ANTHROPIC_BEDROCK_BASE_URL": url,
        "AWS_REGION": "us-east-1",
        "ANTHROPIC_VERTEX_BASE_URL": f"{url}/v1",
        "ANTHROPIC_VERTEX_PROJECT_ID": "p",
        "CLOUD_ML_REGION": "global",
        "METADATA_SERVER_DETECTION": "none",
    }
    return replace(launch, environment=launch.environment | variables)


def _codex_on_azure(url: str) -> Launch:
    launch = CLIENTS["codex"].launch(url)
    azure = f"""
        model_provider = "azure"
        model_providers.azure = {{name = "Azure", base_url = "{url}/openai/v1", env_key = "CODEX_API_KEY"}}
    """
    return replace(launch, files={name: text + azure for name, text in launch.files.items()})


@asynccontextmanager
async def _program(
    folder: Path, command: list[Any], variables: dict[str, str], up: str
) -> AsyncIterator[str]:
    """A server that takes `--host` and `--port`, once it answers at the path `up`."""
    _require(os.access(command[0], os.X_OK), f"{command[0]} is not installed; `make recipes` installs it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box, url = _box(folder), f"http://127.0.0.1:{port}"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    async with box.running(words, variables) as process, aiohttp.ClientSession() as session:
        async with asyncio.timeout(_LONGEST_RUN):
            while not await _answers(session, url + up):
                _require(process.returncode is None, box.stderr[-2000:])
                await asyncio.sleep(0.5)
        yield url


async def _answers(session: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with session.get(url) as response:
            return response.ok
    except aiohttp.ClientError:
        return False


def _litellm(folder: Path, openai: str) -> Any:
    command = [ROOT / ".cache/peers/bin/litellm", "--config", ROOT / "config/litellm/models.yaml"]
    quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
    variables = _CREDENTIALS | quiet | {"OPENAI_BASE_URL": f"{openai}/v1", "OPENAI_API_KEY": KEY}
    return _program(folder, command, variables, "/health/liveliness")


async def _through_litellm(folder: Path) -> None:
    sent = await _through_an_outage("litellm-fallback", "claude-code", folder, _litellm)
    _require(not any("/messages" in request.target for request in sent), "nothing was translated")


async def _with_a_key_pool(folder: Path) -> None:
    box, client = _box(folder), CLIENTS["claude-code"]
    task = Task(_OUTAGE, 0, client.call, box.work)
    limit = Provider.playing(Act(status=429, headers={"Retry-After": "3600"}))

    async def limiting(request: web.BaseRequest) -> web.StreamResponse:
        limited = task.cuts and request.headers.get("x-api-key") == _POOL["ANTHROPIC_KEY_1"]
        return await (limit if limited else task.provider).handle(request)

    async with serving(limiting) as url:
        exit_code = await _finish(box, _under_run("key-pool", "claude-code", [url, url], client.launch(url)))
    _require_success(task, exit_code, box)
    _require(len(limit.received) == 1, f"the limited key was tried {len(limit.received)} times")


async def _to_llama(agent: str, brief: list[str], folder: Path) -> None:
    """The model is tiny, so the agent's prompt is kept `brief`, and any words will do for an answer."""
    llama = ROOT / ".cache/llama"
    command = [llama / "bin/llama-server", "--model", llama / "model.gguf", "--offline", "--no-ui", "--jinja"]
    command += ["--ctx-size", "8192", "--parallel", "1", "--threads", "1", "--temp", "0"]
    command += ["--predict", "24", "--reverse-prompt", "."]  # Claude Code's own token limit lifts the first
    box, down = _box(folder), Provider(lambda request: Act(status=503 if request.api else 426))
    async with serving(down.handle) as first, _program(folder, command, {}, "/health") as local:
        launch = CLIENTS[agent].launch(first)
        box.furnish({"brief.md": "Answer briefly."})
        launch = replace(launch, command=[*launch.command, *(word.format(box.home) for word in brief)])
        exit_code = await _finish(box, _under_run("local-fallback", agent, [first, local], launch))
    said = f"{box.stdout[-2000:]}{box.stderr[-2000:]}"
    _require(exit_code == 0 and box.stdout.strip() and "unbroken: recovered 1" in box.stderr, said)


RECIPES: dict[str, Callable[[Path], Awaitable[object]]] = {
    "claude-bedrock": partial(_on_a_cloud, "claude-bedrock", "claude-code", partial(_claude_on, "BEDROCK")),
    "claude-vertex": partial(_on_a_cloud, "vertex-azure", "claude-code", partial(_claude_on, "VERTEX")),
    "codex-azure": partial(_on_a_cloud, "vertex-azure", "codex", _codex_on_azure),
    "gemini-vertex": partial(_through_an_outage, "vertex-azure", "gemini-cli"),
    "claude-key-pool": _with_a_key_pool,
    "claude-litellm": _through_litellm,
    "claude-llama": partial(_to_llama, "claude-code", ["--system-prompt-file={}/brief.md", "--tools=Read"]),
    "codex-llama": partial(_to_llama, "codex", ["--config=model_instructions_file='{}/brief.md'"]),
}


async def main(names: list[str]) -> int:
    failures = 0
    for name in names:
        with TemporaryDirectory(prefix="recipe-", ignore_cleanup_errors=True) as folder:
            try:
                await RECIPES[name](Path(folder))
                print(name, "pass", flush=True)
            except RecipeError as error:
                failures += 1
                print(name, "FAILS:", error, flush=True)
    return failures


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - RECIPES.keys():
        sys.exit(f"there is no recipe {unknown.pop()}; use any of: {', '.join(RECIPES)}")
    try:
        sandbox.leave_the_network()
    except sandbox.SandboxError as error:
        sys.exit(str(error))
    sys.exit(asyncio.run(main(sys.argv[1:] or list(RECIPES))))
