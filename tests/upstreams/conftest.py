import pytest

from tests.support.clouds import SETTINGS, Clouds
from unbroken.faults.provider import Act
from unbroken.upstreams import google_tokens, signing


@pytest.fixture
async def clouds(aiohttp_raw_server, monkeypatch, tmp_path):
    clouds = Clouds(aiohttp_raw_server)
    await clouds.sign_in(tmp_path)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "PROXY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake")
    google_tokens._credentials.cache_clear()
    signing._session.cache_clear()
    return clouds


@pytest.fixture
def behind(start, clouds):
    """Start a `Rig` whose last upstream, `rig.cloud`, is on `cloud`. With `first=None` it is the only one."""

    async def behind(cloud, *acts, first=Act(status=529), path="", upstream=None, **route):  # noqa: B008
        provider, url = await clouds.start(cloud, *acts)
        settings = SETTINGS[cloud] | (upstream or {})
        route.setdefault("retry", {"attempts": 2})
        if first is None:
            rig = await start(url + path, upstreams=[settings], **route)
        else:
            rig = await start(first, fallbacks=[url + path], upstreams=[{}, settings], **route)
        rig.cloud, rig.cloud_url = provider, url
        return rig

    return behind
