"""Where `unbroken run` sends each kind of command. No proxy runs here, so no route is ever used."""

import json
import shlex

import pytest

from unbroken.config import ConfigError, parse
from unbroken.launch.agents import point
from unbroken.launch.detours import Detours
from unbroken.launch.timeouts import outlasting

PROXY = "http://127.0.0.1:9"


@pytest.fixture
def launch(tmp_path):
    """Point a stand-in for `program` that `says` one thing. Returns the launch and the routes' upstreams."""

    def launch(program, *words, says="", files=None, **environ):
        (tmp_path / program).write_text(f"#!/bin/sh\necho {shlex.quote(says)}")
        (tmp_path / program).chmod(0o755)
        for name, text in (files or {}).items():
            (tmp_path / name).write_text(text)
        detours = Detours(PROXY)
        pointed = point([str(tmp_path / program), *words], {"CODEX_HOME": str(tmp_path), **environ}, detours)
        return pointed, {route: str(origin) for route, origin in detours.origins.items()}

    return launch


def test_the_sdks_variables_default_to_their_providers(launch):
    pointed, routes = launch("app", "--flag", OTHER="kept", OPENAI_BASE_URL="")
    assert pointed.command[1:] == ["--flag"]
    assert {name: value for name, value in pointed.environment.items() if name != "CODEX_HOME"} == {
        "OTHER": "kept",
        "ANTHROPIC_BASE_URL": f"{PROXY}/anthropic",
        "OPENAI_BASE_URL": f"{PROXY}/openai/v1",
        "GOOGLE_GEMINI_BASE_URL": f"{PROXY}/gemini",
        "CODE_ASSIST_ENDPOINT": f"{PROXY}/code-assist",
    }
    assert routes == {
        "anthropic": "https://api.anthropic.com",
        "openai": "https://api.openai.com",
        "gemini": "https://generativelanguage.googleapis.com",
        "code-assist": "https://cloudcode-pa.googleapis.com",
    }


def test_an_http_proxy_is_not_asked_for_loopback(launch):
    pointed, _ = launch("app", HTTPS_PROXY="http://proxy.example", NO_PROXY="inside.example")
    assert pointed.environment["no_proxy"] == pointed.environment["NO_PROXY"] == "inside.example,127.0.0.1"


def test_routes_never_collide_with_each_other_or_our_own_paths():
    detours = Detours(PROXY)
    names = [("My_AI", "a"), ("my-ai", "b"), ("my-ai", "a"), ("metrics", "c")]
    routes = [detours.add(name, f"https://{host}.example").removeprefix(PROXY) for name, host in names]
    assert routes == ["/my-ai", "/my-ai-2", "/my-ai", "/metrics-2"]


@pytest.mark.parametrize(
    ("login", "path", "upstream"),
    [
        ("API key configured - ***", "/openai/v1", "https://api.openai.com"),
        ("Logged in using ChatGPT", "/openai-2/backend-api/codex", "https://chatgpt.com"),
    ],
)
def test_codex_goes_where_its_login_belongs(launch, login, path, upstream):
    pointed, routes = launch("codex", "resume", says=login)
    assert pointed.command[1:] == ["--config", f'openai_base_url="{PROXY}{path}"', "resume"]
    assert routes[path.split("/")[1]] == upstream


@pytest.mark.parametrize("login", ["Not logged in", "Logged in using Amazon Bedrock API key"])
def test_codex_with_an_unknown_login_is_left_alone(launch, login):
    assert launch("codex", says=login)[0].command[1:] == []


def test_codex_with_a_key_uses_the_base_url_that_is_set(launch):
    pointed, routes = launch("codex", "exec", CODEX_API_KEY="fake", OPENAI_BASE_URL="https://a.example/x/v1")
    assert pointed.command[1:] == ["--config", f'openai_base_url="{PROXY}/openai/x/v1"', "exec"]
    assert routes["openai"] == "https://a.example"


def test_codex_providers_are_pointed_and_a_profile_wins(launch):
    files = {
        "config.toml": """
            model_providers.work.base_url = "https://a.example/v1"
            model_providers.amazon-bedrock.base_url = "https://signed.example"
            model_providers.odd.base_url = "https://c.example/?version=1"
        """,
        "late.config.toml": 'model_providers.work.base_url = "https://b.example/v1"',
    }
    pointed, routes = launch("codex", "-p", "late", files=files)
    assert pointed.command[1:] == [
        "--config",
        f'model_providers.work.base_url="{PROXY}/work/v1"',
        "-p",
        "late",
    ]
    assert routes["work"] == "https://b.example"


@pytest.mark.parametrize(
    "form", ["-c openai_base_url={}", '--config=openai_base_url="{}"', "-copenai_base_url={}"]
)
def test_a_base_url_on_the_codex_command_line_is_replaced_in_place(launch, form):
    pointed, routes = launch("codex", "exec", *form.format("https://a.example/v1").split())
    assert pointed.command[1:] == ["exec", *form.format(f"{PROXY}/openai-2/v1").split()]
    assert routes["openai-2"] == "https://a.example"


def test_a_broken_codex_file_is_named(launch):
    with pytest.raises(ConfigError, match=r"config\.toml: cannot be read"):
        launch("codex", files={"config.toml": "= ="})


def test_opencode_keeps_its_inline_settings_and_gains_no_provider(launch):
    resolved = {"provider": {"work": {"options": {"baseURL": "https://a.example/v1"}}, "openai": {}}}
    inline = {"model": "work/big", "provider": {"work": {"options": {"timeout": 5}}}}
    pointed, routes = launch(
        "opencode", says=json.dumps(resolved), OPENCODE_CONFIG_CONTENT=json.dumps(inline)
    )
    assert json.loads(pointed.environment["OPENCODE_CONFIG_CONTENT"]) == {
        "model": "work/big",
        "provider": {"work": {"options": {"timeout": 5, "baseURL": f"{PROXY}/work/v1"}}},
    }
    assert routes["work"] == "https://a.example"
    assert pointed.environment["ANTHROPIC_BASE_URL"] == f"{PROXY}/anthropic/v1"


def test_opencode_with_a_google_key_is_pointed_at_gemini(launch):
    pointed, routes = launch("opencode", says="{}", GEMINI_API_KEY="fake")
    google = json.loads(pointed.environment["OPENCODE_CONFIG_CONTENT"])["provider"]["google"]
    assert google == {"options": {"baseURL": f"{PROXY}/google/v1beta"}}
    assert routes["google"] == routes["gemini"]


def test_inline_opencode_settings_that_we_cannot_read_are_named(launch):
    with pytest.raises(ConfigError, match="OPENCODE_CONFIG_CONTENT is not a plain JSON object"):
        launch("opencode", says="{}", OPENCODE_CONFIG_CONTENT="[]")


def test_a_gateway_under_another_variable_is_not_swapped_for_the_provider(launch):
    pointed, routes = launch("app", OPENAI_API_BASE="http://gateway.test/v1")
    assert (
        pointed.environment["OPENAI_BASE_URL"]
        == pointed.environment["OPENAI_API_BASE"]
        == f"{PROXY}/openai/v1"
    )
    assert routes["openai"] == "http://gateway.test"


@pytest.mark.parametrize(
    ("routes", "base_url", "path"),
    [
        ("{openai: 'https://gateway.test'}", "https://api.openai.com/v1", "/openai/v1"),
        ("{openai: 'https://gateway.test/v1'}", "https://api.openai.com/v1", "/openai"),
        (
            "{batch: 'https://api.openai.com', openai: 'https://a.test'}",
            "https://api.openai.com/v1",
            "/openai/v1",
        ),
        ("{batch: 'https://api.openai.com'}", "https://API.openai.com:443/v1/", "/batch/v1"),
        ("{a: 'https://a.test', team: 'https://a.test/team'}", "https://a.test/team/v1", "/team/v1"),
    ],
)
def test_a_configured_route_takes_the_base_url_that_it_stands_for(routes, base_url, path):
    detours = Detours(PROXY, parse(f"routes: {routes}".encode()).routes)
    assert (detours.add("openai", base_url), detours.origins) == (PROXY + path, {})


@pytest.mark.parametrize(
    "base_url",
    ["https://other.test/team", "https://a.test/teams", "http://a.test/team", "https://a.test:8/team"],
)
def test_the_key_for_another_base_url_never_goes_to_a_configured_route(base_url):
    configured = parse(b"routes: {openai: 'https://a.test/team'}").routes
    detours = Detours(PROXY, configured)
    assert detours.add("openai", base_url).startswith(f"{PROXY}/openai-2/")
    [(name, route)] = detours.routes(configured["openai"]).items()
    assert (name, str(route.upstreams[0].url)) == ("openai-2", base_url.rpartition("/")[0])


def test_the_users_time_outs_are_raised_and_never_lowered():
    own = {
        "API_TIMEOUT_MS": "9000000",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "1000",
        "API_FORCE_IDLE_TIMEOUT": "1",
    }
    assert outlasting(3600, own) == {"CLAUDE_STREAM_IDLE_TIMEOUT_MS": "4200000"}
    assert outlasting(300, {}) == {}
    assert outlasting(1e9, {"API_TIMEOUT_MS": "soon"}) == {
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "2147483647",
        "API_TIMEOUT_MS": "2147483647",
        "API_FORCE_IDLE_TIMEOUT": "0",
    }
