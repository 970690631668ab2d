import math
from pathlib import Path

import pytest

from unbroken import agents
from unbroken.agents import Request, Session, profile_for
from unbroken.agents.sdks import READ_TIMEOUT
from unbroken.recovery.profile import AGENTS_WAIT

LOCAL, STAND_IN = "http://127.0.0.1:11434", "http://127.0.0.1:9/ollama"


@pytest.fixture
def home(tmp_path):
    """A repository with a `.env` at its root, which wins directly, and another in a folder."""
    for name in ("repo/.git/HEAD", "repo/.env", "repo/backend/.env"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"OPENAI_API_KEY={name}\n")
    return tmp_path


def start(home, *arguments, **shell):
    command, own = ["aider", *arguments], {"HOME": str(home), **shell}
    session = agents.read_session(command, own)
    return agents.start(
        session, command, own=own, environment=own, wrap=lambda *_: STAND_IN, folder=home, wait=None
    ).environment


@pytest.mark.parametrize("arguments", [[], ["--env-file", "mine"]])
def test_a_base_url_from_the_shell_gets_its_stand_in_with_no_file(home, monkeypatch, arguments):
    monkeypatch.chdir(home / "repo/backend")
    environment = start(home, *arguments, OLLAMA_API_BASE=LOCAL)
    assert environment == {"HOME": str(home), "OLLAMA_API_BASE": STAND_IN}


def test_our_file_never_lets_a_folders_dotenv_win_over_the_roots(home, monkeypatch):
    (home / ".env").write_text(f"OLLAMA_API_BASE={LOCAL}\n")
    monkeypatch.chdir(home / "repo/backend")
    assert "AIDER_ENV_FILE" not in start(home)
    monkeypatch.chdir(home / "repo")
    assert STAND_IN in Path(start(home, "backend/main.py")["AIDER_ENV_FILE"]).read_text()


@pytest.mark.parametrize(("named", "limit"), [({READ_TIMEOUT: "30.0"}, 27), ({}, math.inf)])
def test_a_stall_gets_its_second_attempt_no_later_than_by_its_own_timeout(named, limit):
    profile = profile_for(Request({"User-Agent": "OpenAI/Python 2.20.0", **named}), Session(agent="aider"))
    assert (profile.silence_limit, profile.wait) == (limit, AGENTS_WAIT)
