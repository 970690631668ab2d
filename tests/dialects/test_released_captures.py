import json
import shutil

from tests.support.journal import unbroken
from tests.support.programs import ROOT


async def test_continuations_that_the_first_release_captured_still_verify(tmp_path):
    """They were joined with no check, so two of them say their opening twice."""
    path = shutil.copy(ROOT / "tests/fixtures/continuations-v1.sqlite3", tmp_path / "journal.db")
    records = list(map(json.loads, (await unbroken("log", "--json", "--journal", path)).stdout.splitlines()))
    assert [record["attempts"][1]["continuation"] for record in records] == [True] * 11
    for record in records:
        assert (await unbroken("verify", record["id"], "--journal", path)).exit_code == 0
