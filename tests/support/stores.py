"""Fixtures for tests that use the journal."""

from contextlib import contextmanager

import pytest
import trustme

from tests.support.journal import RedisServer

SERVERS = {"redis": ("redis-server", False), "valkey over TLS": ("valkey-server", True)}


@contextmanager
def running_server(kind, folder, monkeypatch):
    trustme.CA().cert_pem.write_to_path(roots := folder / "roots.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(roots))  # each connection would load all of the system's
    server = RedisServer(folder, *SERVERS[kind])
    server.start()
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture(params=SERVERS)
def redis(request, tmp_path, monkeypatch):
    with running_server(request.param, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(params=["sqlite", *SERVERS])
def place(request, tmp_path, monkeypatch):
    """The `journal` setting, for each store in turn."""
    if request.param == "sqlite":
        yield str(tmp_path / "journal.db")
    else:
        with running_server(request.param, tmp_path, monkeypatch) as server:
            yield server.url


@pytest.fixture(autouse=True)
def brisk_pace(monkeypatch):
    monkeypatch.setattr("unbroken.journal.recorder.WRITE_EVERY", 0.02)
    monkeypatch.setattr("unbroken.idempotency.backlog.RETRY_EVERY", 0.05)
    monkeypatch.setattr("unbroken.idempotency.copier.COPY_EVERY", 0.02)
    monkeypatch.setattr("unbroken.idempotency.delivery.LOOK_EVERY", 0.02)
    monkeypatch.setattr("unbroken.status.events.CHECKPOINT_EVERY", 0.25)
    # A busy machine must not pass for a slow store.
    monkeypatch.setattr("unbroken.journal.redis.RedisStore.patience", 20.0)
    monkeypatch.setattr("unbroken.journal.sqlite.SqliteStore.patience", 20.0)
