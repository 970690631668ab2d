import pytest

from unbroken.config import JournalSettings
from unbroken.config.journal import store_place
from unbroken.journal import open_store
from unbroken.journal.store import StoreError


@pytest.mark.parametrize("redis", ["valkey over TLS"], indirect=True)
@pytest.mark.parametrize(
    "spoil",
    [lambda url: url.partition("?")[0], lambda url: url.replace("127.0.0.1", "localhost")],
    ids=["unknown authority", "another name"],
)
async def test_a_certificate_that_does_not_fit_is_refused(redis, spoil):
    store = open_store(JournalSettings(store_place(spoil(redis.url))))
    with pytest.raises(StoreError, match="certificate verify failed"):
        await store.holder("key")
    await store.close()
