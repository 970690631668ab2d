"""Who may use the proxy, and where a request can go."""

import asyncio

import pytest

from tests.support.rig import ANSWER
from unbroken.faults.provider import Act
from unbroken.faults.scripts import APIS

TOKEN = "let-me-in"


@pytest.mark.parametrize(
    ("headers", "query"),
    [
        ({"Unbroken-Token": TOKEN}, ""),
        ({"Authorization": f"Bearer {TOKEN}"}, ""),
        ({"x-api-key": TOKEN, "Authorization": f"bearer {TOKEN}"}, ""),
        ({"x-goog-api-key": TOKEN}, ""),
        ({}, f"&key={TOKEN}"),
    ],
)
async def test_the_access_token_is_accepted_wherever_a_key_goes_and_never_forwarded(start, headers, query):
    rig = await start(Act(ANSWER), top={"access_token": TOKEN})
    result = await rig.send("POST", APIS["gemini"].path + query, json=APIS["gemini"].request, headers=headers)
    [received] = rig.provider.received
    assert (result.status, TOKEN in f"{received.target} {received.headers}") == (200, False)


async def test_the_clients_own_key_passes_beside_the_token(start):
    rig = await start(Act(ANSWER), top={"access_token": TOKEN})
    await rig.ask(headers={"Unbroken-Token": TOKEN, "Authorization": "Bearer mine"})
    assert rig.provider.received[0].headers["Authorization"] == "Bearer mine"


@pytest.mark.parametrize("offered", ["", TOKEN[:-1], TOKEN + "x", "é"])
async def test_a_wrong_token_is_refused_in_the_dialects_shape(start, offered):
    rig = await start(Act(ANSWER), top={"access_token": TOKEN})
    result = await rig.ask("anthropic", {"x-api-key": offered})
    assert (result.status, result.json["error"]["type"], rig.requests) == (401, "authentication_error", [0])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Proxy.Internal:8741"}, 200),
        ({"Host": "a.team.test"}, 200),
        ({"Host": "rebound.test"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Origin": "https://page.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Mode": "cors"}, 200),  # Node's fetch sends this
        ({"Origin": "https://app.test", "Sec-Fetch-Site": "cross-site"}, 200),
    ],
)
async def test_web_pages_are_refused_unless_allowed(start, headers, status):
    allowed = {"allowed_hosts": ["proxy.internal", "*.team.test"], "allowed_origins": ["https://App.test/"]}
    rig = await start(Act(ANSWER), top=allowed)
    assert ((await rig.ask(headers=headers)).status, rig.requests) == (status, [status == 200])


async def test_an_allowed_page_gets_its_preflight_and_can_read_the_answer(start):
    rig = await start(Act(ANSWER), top={"allowed_origins": "https://app.test", "access_token": TOKEN})
    page = {"Origin": "https://app.test"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = await rig.send("OPTIONS", "/v1/messages", headers=page | asks)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    answer = await rig.ask(headers=page | {"x-api-key": TOKEN})
    assert answer.headers["Access-Control-Allow-Origin"] == "https://app.test"


async def test_no_path_or_header_steers_a_request_to_another_host(start):
    rig = await start(Act(), fallbacks=[[Act()]])
    first, other = (upstream.url.raw_authority for upstream in rig.proxy.config.routes["test"].upstreams)
    targets = {
        f"/test//{other}/x": 200,
        f"/test/@{other}/x": 200,
        f"/test/http://{other}/x": 200,
        f"/test/\\\\{other}/x": 200,
        f"/test?@{other}": 200,
        f"/test@{other}/x": 404,
        f"//{other}/test": 404,
        f"http://{other}/test/x": 400,
        **{f"/test/a/{dots}/b": 400 for dots in ("..", ".", "%2e%2E", "..%2f", "..;", "%5c..%5c")},
    }
    steering = f"Host: {other}\r\nX-Forwarded-Host: {other}\r\nForwarded: host={other}\r\n"
    for target, status in targets.items():
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.proxy.config.listen.port)
        writer.write(f"GET {target} HTTP/1.1\r\n{steering}\r\n".encode())
        assert int((await reader.readline()).split()[1]) == status, target
        writer.close()
    assert rig.requests == [5, 0]
    assert {received.headers["Host"] for received in rig.provider.received} == {first}


@pytest.mark.parametrize(
    ("header", "advice"), [("Unbroken-Hold", "did you mean 'tools'"), ("Unbroken-Seal", "use one of")]
)
async def test_a_bad_header_of_ours_is_explained(start, header, advice):
    result = await (await start(Act())).ask(headers={header: "tool"})
    assert (result.status, advice in result.json["error"]["message"]) == (400, True)
