from pathlib import Path

import pytest

from tests.support.rig import ANSWER, again
from tests.support.simulation import RESET, World, says
from unbroken import agents
from unbroken.agents import Request, Session, profile_for
from unbroken.faults.scripts import Reply
from unbroken.recovery.rungs import Rung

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


@pytest.mark.parametrize("api", ["chat", "ollama"])
def test_a_draft_in_cut_think_tags_is_left_for_it_to_drop(api):
    """It applies an edit wherever in the text that stands."""
    aider = profile_for(Request({"User-Agent": "litellm/1.80.0"}), Session(agent="aider"))
    drafts = says(api, Reply(text="<think> " + "a wrong draft " * 9), "text", RESET)
    played = World().play(drafts, says(api, ANSWER), api=api, agent=aider, rung=Rung.LIVE)
    assert (len(played.requests), played.record.reason, played.result.heard.complete) == (
        1,
        "committed",
        False,
    )

    thinks = says(api, ANSWER, "thinking", RESET)
    assert (
        World()
        .play(thinks, says(api, again(ANSWER)), api=api, agent=aider, rung=Rung.LIVE)
        .result.says(ANSWER)
    )
