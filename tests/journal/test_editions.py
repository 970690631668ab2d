import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.endings import FLAWS
from tests.support.journal import unbroken
from tests.support.programs import ROOT
from tests.support.rig import ANSWER, CALL, again
from unbroken.faults.provider import Act, Fault
from unbroken.server import turns


async def test_what_the_first_release_captured_verifies_although_labels_and_endings_have_changed(tmp_path):
    """Each turn's model names its case, such as inline thinking or an empty answer."""
    path = shutil.copy(ROOT / "tests/fixtures/endings-v1.sqlite3", tmp_path / "journal.db")
    log = await unbroken("log", "--json", "--limit", 99, "--journal", path)
    records = list(map(json.loads, log.stdout.splitlines()))
    assert len(records) == 27
    results = [
        (record["model"], await unbroken("verify", record["id"], "--journal", path)) for record in records
    ]
    assert [(case, result.output) for case, result in results if result.exit_code] == []


async def test_what_version_0_2_0_stored_verifies_and_replays(start, tmp_path):
    """It has a recovery on each rung, a hedge, a flawed ending, and one turn of a named run."""
    path = shutil.copy(ROOT / "tests/fixtures/journal-0.2.0.sqlite3", tmp_path / "journal.db")
    records = list(map(json.loads, (await unbroken("log", "--json", "--journal", path)).stdout.splitlines()))
    assert sorted(record["outcome"] for record in records) == ["ok", *["recovered"] * 7]
    for record in records:
        result = await unbroken("verify", record["id"], "--journal", path)
        assert result.exit_code == 0, (record["model"], result.output)

    with closing(sqlite3.connect(path)) as db:
        db.executescript("UPDATE responses SET expires = 1e12")
    rig = await start(Act(status=500), top={"journal": str(path)})
    assert (await rig.ask("chat", {"Unbroken-Run": "fixture"})).says(ANSWER)


async def test_todays_captures_of_flawed_endings_verify(start, tmp_path):
    path, half = tmp_path / "journal.db", FLAWS["half_call"](CALL)
    acts = [Act(half), Act(again(CALL)), Act(half), Act(again(half)), Act(half), Act(status=400)]
    rig = await start(*acts, top={"journal": {"store": str(path), "capture": True}})
    for number, outcome in enumerate(["recovered", "provider_error", "provider_error"], 1):
        await rig.ask()
        record = await rig.record(number)
        await rig.proxy.services.journal.flush()
        result = await unbroken("verify", record.id, "--journal", path)
        assert (record.outcome, result.exit_code) == (outcome, 0), result.output


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("edition", "kind"), [(2, b"invalid_request_error"), (turns.EDITION, b"rate_limit_error")]
)
async def test_a_429_in_an_open_stream_verifies_under_its_editions_name(
    start, tmp_path, monkeypatch, api, edition, kind
):
    monkeypatch.setattr(turns, "EDITION", edition)
    path, spent = tmp_path / "journal.db", Act(status=429, body=b'{"error": {"code": "insufficient_quota"}}')
    journal = {"store": str(path), "capture": True}
    rig = await start(Act(ANSWER, Fault("reset", "thinking")), spent, top={"journal": journal})
    assert b'"type":"%s","param":null,"code":"insufficient_quota"' % kind in (await rig.ask(api)).body
    record = await rig.record()
    await rig.proxy.services.journal.flush()
    result = await unbroken("verify", record.id, "--journal", path)
    assert result.exit_code == 0, result.output
