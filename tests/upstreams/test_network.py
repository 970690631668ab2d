"""Which proxy and which certificates an upstream is reached with."""

import asyncio
import ssl

import pytest
import trustme
from aiohttp import web
from yarl import URL

from tests.support.rig import ANSWER
from unbroken.faults.provider import Act, Provider
from unbroken.upstreams.network import proxy_for


@pytest.mark.parametrize(
    ("url", "proxies", "chosen"),
    [
        ("https://a.test", {"all": "http://all:1"}, "http://all:1"),
        ("http://a.test", {"all": "all:1", "https": "http://own:1"}, "http://all:1"),
        ("https://a.test", {"all": "socks5://all:1", "https": "http://own:1"}, "http://own:1"),
        ("https://a.test", {"all": "socks5://all:1", "no": "a.test"}, None),
        ("http://localhost:11434", {"all": "socks5://all:1"}, None),
    ],
)
def test_all_proxy_stands_in_for_a_schemes_own_variable(url, proxies, chosen):
    assert proxy_for(URL(url), proxies) == (chosen and URL(chosen))


@pytest.fixture
async def private_provider(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    handler = web.Server(Provider.playing(Act(ANSWER)).handle)
    server = await asyncio.get_running_loop().create_server(handler, "127.0.0.1", 0, ssl=context)
    yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


async def test_all_proxy_is_asked_for_a_tunnel(start, private_provider, aiohttp_raw_server, monkeypatch):
    asked = []

    async def refuse(request):
        asked.append(request.method)
        return web.Response(status=403)

    monkeypatch.setenv("ALL_PROXY", str((await aiohttp_raw_server(refuse)).make_url("")))
    await (await start(private_provider, retry={"attempts": 1})).ask()
    assert asked == ["CONNECT"]


@pytest.mark.parametrize("variable", ["ALL_PROXY", "HTTPS_PROXY"])
@pytest.mark.parametrize("value", ["socks5://me:SECRET@127.0.0.1:1", "http://me:SECRET@127.0.0.1:port"])
async def test_a_proxy_that_cannot_be_used_is_named_and_not_bypassed(
    start, private_provider, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value)
    result = await (await start(private_provider)).ask()
    assert (result.status, result.headers["Unbroken-Attempts"]) == (502, "1")
    assert f"{variable} is not an HTTP proxy" in result.json["error"]["message"]
    assert b"SECRET" not in result.body


@pytest.mark.parametrize(("chosen", "status"), [(False, 200), (True, 502)])
async def test_a_python_without_certificates_gets_the_systems_unless_the_user_chose_some(
    start, private_provider, tmp_path, monkeypatch, chosen, status
):
    nowhere = ssl.DefaultVerifyPaths(None, None, "CHOSEN_FILE", "", "CHOSEN_FOLDER", "")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: nowhere)
    monkeypatch.setattr("unbroken.upstreams.network.MACOS_CERTIFICATES", str(tmp_path / "ca.pem"))
    if chosen:
        monkeypatch.setenv("CHOSEN_FILE", "mine.pem")
    assert (await (await start(private_provider)).ask()).status == status
