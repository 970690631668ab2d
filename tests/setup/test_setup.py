"""What `setup` does to the agents' files. test_agents.py shows that the real agents obey them."""

import json
import tomllib

import pytest

from tests.support.laptop import SECRET
from unbroken.config import load
from unbroken.config.model import BUILT_IN_ROUTES
from unbroken.setup.formats import jsonc

CLAUDE, CODEX, GEMINI = ".claude/settings.json", ".codex/config.toml", ".gemini/.env"
OPENCODE = ".config/opencode/opencode.jsonc"
FILES = {
    CLAUDE: f'{{"env": {{"ANTHROPIC_AUTH_TOKEN": "{SECRET}", "ANTHROPIC_BASE_URL": "https://gw.test/a"}}}}',
    CODEX: f"# Mine\n[model_providers.work]\nbase_url = 'https://gw.test/{SECRET}/v1' # ours\n",
    GEMINI: f"GEMINI_API_KEY={SECRET}",
    OPENCODE: f'{{\n  // Mine\n  "provider": {{"openai": {{"options": {{"apiKey": "{SECRET}"}}}}}},\n}}\n',
}


@pytest.fixture
def lived_in(laptop):
    laptop.install("codex", "echo Logged in using ChatGPT")
    for name, text in FILES.items():
        laptop.write(name, text)
    return laptop


def env_of(laptop):
    return json.loads((laptop.home / CLAUDE).read_text())["env"]


def routes_of(laptop):
    return {name: str(route.upstreams[0].url) for name, route in load(laptop.config).routes.items()}


def test_every_agent_is_pointed_once_and_put_back_byte_for_byte(lived_in):
    before, url = lived_in.files(), lived_in.url
    result = lived_in.point()
    after = lived_in.files()

    assert result.exit_code == 0
    assert env_of(lived_in)["ANTHROPIC_BASE_URL"] == f"{url}/to-gw-test/a"
    assert after[CODEX].decode() == (
        f'openai_base_url = "{url}/to-chatgpt-com/backend-api/codex"\n'
        f"# Mine\n[model_providers.work]\nbase_url = '{url}/to-gw-test/{SECRET}/v1' # ours\n"
    )
    assert after[GEMINI].decode() == f"{FILES[GEMINI]}\nGOOGLE_GEMINI_BASE_URL={url}/gemini\n"
    assert json.loads(after[".gemini/settings.json"])["security"]["auth"]["selectedType"] == "gemini-api-key"
    options = {"apiKey": SECRET, "baseURL": f"{url}/openai/v1"}
    assert jsonc.parse(after[OPENCODE].decode()) == {"provider": {"openai": {"options": options}}}
    gateways = {"to-gw-test": "https://gw.test", "to-chatgpt-com": "https://chatgpt.com"}
    assert routes_of(lived_in) == BUILT_IN_ROUTES | gateways
    assert "- env.ANTHROPIC_BASE_URL = https://gw.test/a\n" in result.output
    assert "will fail until you run: unbroken serve --config" in result.output
    assert SECRET not in result.output
    assert {(lived_in.home / name).stat().st_mode & 0o777 for name in after.keys() - before} == {0o600}

    assert "Nothing to change." in lived_in.point().output
    assert lived_in.files() == after
    undone = lived_in.point("--undo")
    assert (undone.exit_code, SECRET in undone.output) == (0, False)
    assert lived_in.files() == before


def test_it_asks_first(lived_in):
    before = lived_in.files()
    for typed in ("n\n", "\n", ""):
        result = lived_in.run("setup", "--no-service", typed=typed)
        assert (result.exit_code, lived_in.files()) == (1, before)
    assert result.output.index("+ env.ANTHROPIC_BASE_URL") < result.output.index("Make these changes?")
    lived_in.run("setup", "--no-service", "claude", typed="y\n")
    assert [name for name in FILES if lived_in.files()[name] != before[name]] == [CLAUDE]


def test_undo_keeps_what_the_user_has_changed_since(lived_in):
    lived_in.write(CLAUDE, '{\n  "model": "a"\n}\n')
    lived_in.point()
    edits = {
        CLAUDE: ('"a"', '"b"'),
        CODEX: (f"{lived_in.url}/to-gw-test/", "https://new.test/"),
        GEMINI: ("GEMINI_API_KEY", "# Mine\nGEMINI_API_KEY"),
        OPENCODE: ("Mine", "Still mine"),
        ".config/unbroken/unbroken.yaml": ("listen", "defaults: {hold: all}\nlisten"),
    }
    for name, edit in edits.items():
        lived_in.write(name, lived_in.files()[name].decode().replace(*edit))

    assert lived_in.point("--undo").exit_code == 0
    assert [lived_in.files()[name].decode() for name in edits] == [
        '{\n  "model": "b"\n}\n',
        FILES[CODEX].replace("gw.test", "new.test"),
        f"# Mine\n{FILES[GEMINI]}\n",
        FILES[OPENCODE].replace("Mine", "Still mine"),
        f"defaults: {{hold: all}}\nlisten: {lived_in.port}\n",
    ]


def test_a_new_login_or_port_is_followed_and_the_first_values_are_remembered(lived_in):
    before = lived_in.files()
    lived_in.point()
    lived_in.install("codex", "echo Logged in using an API key")
    lived_in.config.write_text(lived_in.config.read_text().replace(str(lived_in.port), "1"))
    lived_in.point()
    assert (
        tomllib.loads(lived_in.files()[CODEX].decode())["openai_base_url"] == "http://127.0.0.1:1/openai/v1"
    )
    assert env_of(lived_in)["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:1/to-gw-test/a"
    lived_in.point("--undo")
    assert [lived_in.files()[name] for name in FILES] == [before[name] for name in FILES]


def test_links_and_modes_stay(laptop):
    real, link = laptop.write("dotfiles/claude.json", "{}"), laptop.home / CLAUDE
    real.chmod(0o640)
    link.parent.mkdir()
    link.symlink_to("../dotfiles/claude.json")
    for flags, is_pointed in (((), True), (("--undo",), False)):
        laptop.point(*flags)
        assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
        assert (laptop.url in real.read_text(), list(real.parent.iterdir())) == (is_pointed, [real])


@pytest.mark.parametrize(
    ("text", "mode", "words"), [(f'{{"key": {SECRET}}}', 0o600, "not valid JSON"), ("{}", 0o400, "read-only")]
)
def test_a_file_that_cannot_be_changed_is_left_alone_and_the_others_are_done(lived_in, text, mode, words):
    lived_in.write(CLAUDE, text).chmod(mode)
    result = lived_in.point()
    assert (result.exit_code, lived_in.files()[CLAUDE].decode()) == (1, text)
    assert f"left alone: ~/.claude/settings.json: it is {words}" in result.output
    assert (SECRET in result.output, lived_in.url in lived_in.files()[CODEX].decode()) == (False, True)


def test_a_file_that_changes_during_the_question_is_not_overwritten(lived_in, monkeypatch):
    monkeypatch.setattr("click.confirm", lambda *_, **__: lived_in.write(CLAUDE, '{"new": 1}'))
    result = lived_in.run("setup", "--no-service", "claude")
    assert (result.exit_code, lived_in.files()[CLAUDE]) == (1, b'{"new": 1}')


@pytest.mark.parametrize(
    ("exported", "expected"),
    [
        ("", {"ANTHROPIC_BASE_URL": "{}/anthropic", "ENABLE_TOOL_SEARCH": "true"}),
        ("https://gw.test:8443/", {"ANTHROPIC_BASE_URL": "{}/to-gw-test-8443"}),
        ("{}/anthropic", {"ANTHROPIC_BASE_URL": "{}/anthropic"}),  # never its own upstream
    ],
)
def test_the_shells_base_url_counts(laptop, monkeypatch, exported, expected):
    laptop.install("claude", "")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", exported.format(laptop.url))
    laptop.point()
    assert env_of(laptop) == {name: value.format(laptop.url) for name, value in expected.items()}
    assert laptop.url not in routes_of(laptop).values()


def test_a_shell_without_the_gateways_variable_does_not_send_its_key_to_the_provider(laptop, monkeypatch):
    laptop.install("claude", "")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gw.test")
    laptop.point()
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    assert "Nothing to change." in laptop.point().output


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (CLAUDE, f'{{"env": {{"ANTHROPIC_BASE_URL": "https://me:{SECRET}@gw.test"}}}}', "or password"),
        (CLAUDE, '{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}', "CLAUDE_CODE_USE_BEDROCK"),
        (CLAUDE, '{"env": {"HTTPS_PROXY": "http://127.0.0.1:1"}}', "NO_PROXY does not list 127.0.0.1"),
        (CLAUDE, "{\n  // Mine\n}", "comment or a trailing comma; look at line 2"),
        (CODEX, 'model = "a"', "codex login"),
        (GEMINI, f"GEMINI_API_KEY={SECRET}\nGOOGLE_GENAI_USE_VERTEXAI=true", "stays as it is"),
        (
            OPENCODE,
            '{"provider": {"a": {"options": {"baseURL": "https://{env:HOST}/v1"}}}}',
            "stays as it is",
        ),
    ],
)
def test_what_would_not_work_behind_the_proxy_stays_and_is_named(laptop, name, text, words):
    laptop.write(name, text)
    before, output = laptop.files(), laptop.point().output
    assert (words in output, SECRET in output, laptop.files()) == (True, False, before)


def test_geminis_key_in_the_home_folders_env_file_is_not_hidden(laptop):
    laptop.install("gemini", "")
    laptop.write(".env", f"GEMINI_API_KEY={SECRET}\n")
    laptop.point()
    assert (GEMINI in laptop.files(), laptop.url in laptop.files()[".env"].decode()) == (False, True)


def test_opencode_gains_only_the_providers_whose_keys_it_has(laptop):
    laptop.install("opencode", r"printf '*  Anthropic \033[90mapi\n*  OpenAI \033[90moauth\n'")
    laptop.point()
    providers = json.loads(laptop.files()[".config/opencode/opencode.json"])["provider"]
    assert providers == {"anthropic": {"options": {"baseURL": f"{laptop.url}/anthropic/v1"}}}


def test_mistakes_are_named(laptop):
    assert "codex is not on PATH" in laptop.point("codex").output
    assert "'claude', 'codex'" in laptop.point("cursor").output
    assert "neither systemd nor launchd" in laptop.run("setup").output
    assert "Nothing to change." in laptop.run("setup", "--undo").output


@pytest.mark.parametrize("setting", [f"access_token: {SECRET}", f"access_tokens: {{me: {SECRET}}}"])
def test_no_agent_is_pointed_at_a_proxy_that_would_turn_it_away(lived_in, setting):
    lived_in.config.write_text(setting)
    before, result = lived_in.files(), lived_in.point()
    assert (result.exit_code, "no access token" in result.output, lived_in.files()) == (1, True, before)


def test_geminis_google_login_is_pointed_by_its_own_variable(laptop):
    laptop.write(".gemini/settings.json", '{"security": {"auth": {"selectedType": "oauth-personal"}}}')
    laptop.point()
    assert laptop.files()[GEMINI].decode() == f"CODE_ASSIST_ENDPOINT={laptop.url}/code-assist\n"
