"""Fixtures for tests that use the journal."""

import pytest

from tests.support.journal import RedisServer


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["sqlite", "redis"])
def place(request, tmp_path):
    """The `journal` setting, for each store in turn."""
    return request.getfixturevalue("redis").url if request.param == "redis" else str(tmp_path / "journal.db")


@pytest.fixture(autouse=True)
def brisk_pace(monkeypatch):
    monkeypatch.setattr("unbroken.journal.recorder.WRITE_EVERY", 0.02)
    monkeypatch.setattr("unbroken.idempotency.RETRY_EVERY", 0.05)
    monkeypatch.setattr("unbroken.idempotency.copier.COPY_EVERY", 0.02)
    monkeypatch.setattr("unbroken.idempotency.delivery.LOOK_EVERY", 0.02)
    monkeypatch.setattr("unbroken.status.events.CHECKPOINT_EVERY", 0.25)
    # A busy machine must not pass for a slow store.
    monkeypatch.setattr("unbroken.journal.redis.RedisStore.patience", 20.0)
    monkeypatch.setattr("unbroken.journal.sqlite.SqliteStore.patience", 20.0)
