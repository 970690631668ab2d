"""Turns over the Responses WebSocket, for a client that we do not know."""

import asyncio
import json
import sys

import pytest
from aiohttp import WSMsgType, web
from openai import AsyncOpenAI

from tests.support.rig import ANSWER, CALL, again, until
from tests.support.sockets import TOOLS, numbered, playing, said, talking
from unbroken.dialects.responses.reader import ResponseReader
from unbroken.dialects.responses.socket import as_messages
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.rewriting import text_to_copy
from unbroken.faults.scripts import APIS, Piece, Reply
from unbroken.recovery import pacing
from unbroken.transport.upstream_socket import UpstreamSocket

ARGUMENTS = json.dumps(CALL.tool.arguments)
CUT_CALL = Act(CALL, Fault("reset", "tool"))


def events_of(reply):
    return [event for _, event in APIS["responses"].streamed(reply)]


async def test_healthy_turns_pass_byte_for_byte_on_one_socket(start):
    events = [json.dumps(event) for event in events_of(ANSWER)]
    asked, sockets = [], []

    async def handler(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        sockets.append(socket)
        async for message in socket:
            asked.append(message.data)
            for event in events:
                await socket.send_str(event)
        return socket

    first = '{"input": "one",  "type": "response.create", "store": false}'
    second = '{"type":"response.create", "previous_response_id":"resp_1", "store":false, "input":"two"}'
    rig = await start(handler)
    async with talking(rig) as talk:
        for message in (first, second):
            await talk.socket.send_str(message)
            assert [await talk.socket.receive_str() for _ in events] == events
    assert asked == [first, second]
    assert len(sockets) == 1


async def test_each_turn_has_a_record_and_the_socket_has_none(start):
    rig = await start(playing(Act(ANSWER)))
    async with talking(rig) as talk:
        await talk.ask(generate=False)
        await talk.ask()
        await talk.ask()
    await until(lambda: not rig.proxy.active)
    assert [record.outcome for record in rig.records] == ["ok", "ok"]
    assert rig.records[0].model == "scripted"
    assert rig.records[0].usage.output_tokens == ANSWER.tokens
    assert rig.proxy.services.bodies.used == 0


@pytest.mark.parametrize(
    ("how", "cause"),
    [("reset", "reset"), ("fin", "fin"), ("close", "fin"), ("overload", "in_band"), ("garbage", "malformed")],
)
async def test_a_cut_call_is_reissued_on_a_new_socket(start, how, cause):
    rig = await start(playing(Act(CALL, Fault(how, "tool")), Act(again(CALL))))
    async with talking(rig) as talk:
        turn = await talk.ask()
    assert turn.completed
    assert turn.arguments == ARGUMENTS
    assert turn.types.count("response.created") == 1
    assert rig.provider.upgrades == 2
    assert [cut.cause for cut in (await rig.record()).cuts] == [cause]


async def test_the_openai_sdk_goes_on_through_a_cut_in_every_turn(start):
    replies = [numbered(CALL, 1), numbered(CALL, 3), numbered(ANSWER, 5)]
    acts = [(Act(r, Fault("reset", "thinking")), Act(again(r, int(r.id) + 1))) for r in replies]
    rig = await start(playing(*(act for pair in acts for act in pair)))
    previous, given = {}, "Hello"
    async with (
        AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="fake") as client,
        client.responses.connect() as socket,
    ):
        for _ in replies:
            await socket.response.create(model="m", store=False, tools=TOOLS, input=given, **previous)
            while (event := await socket.recv()).type != "response.completed":
                assert event.type != "error"
            previous, last = {"previous_response_id": event.response.id}, event.response.output[-1]
            given = [{"type": "function_call_output", "call_id": getattr(last, "call_id", ""), "output": "4"}]
    assert event.response.output_text == ANSWER.text
    history = rig.provider.received[-1].json["input"]
    assert [item.get("id") or item.get("call_id") or item["content"] for item in history] == [
        *("Hello", "rs_2", "fc_2", "call_2", "rs_4", "fc_4", "call_4")
    ]


async def test_a_rebuilt_input_equals_the_one_that_the_socket_had(start):
    rig = await start(playing(Act(CALL), Act(numbered(CALL, 2)), CUT_CALL, Act(again(CALL, 4))))
    async with talking(rig) as talk:
        turn = await talk.ask("warm", generate=False)
        for text in ("one", "two", "three"):
            turn = await talk.ask(text, previous_response_id=turn.id)
    cut, retry = rig.provider.received[2:]
    assert cut.message["input"] == [said("three")]
    assert "previous_response_id" not in retry.message
    assert retry.message["input"] == cut.json["input"]
    assert len(retry.message["input"]) == 8


async def test_turns_are_short_again_after_a_recovery(start):
    rig = await start(playing(CUT_CALL, *(Act(again(CALL, number)) for number in (2, 3, 4))))
    async with talking(rig) as talk:
        turn = await talk.ask()
        for text in ("two", "three"):
            turn = await talk.ask(text, previous_response_id=turn.id)
    assert rig.provider.received[-1].message["input"] == [said("three")]
    assert "rs_1" not in str(rig.provider.received[-1].json)


async def test_reasoning_that_no_other_socket_could_read_is_left_out_of_a_rebuilt_input(start):
    signature = json.dumps(CALL.signature).encode()
    bare = [Piece(p.part, p.data.replace(signature, b"null")) for p in APIS["responses"].pieces(CALL)]
    rig = await start(playing(Act(pieces=bare), CUT_CALL, Act(again(CALL))))
    async with talking(rig) as talk:
        await talk.ask("two", previous_response_id=(await talk.ask()).id)
    items = rig.provider.received[-1].message["input"]
    assert [item.get("type") for item in items] == [None, "function_call", None]
    assert "id" not in items[1]


@pytest.mark.parametrize("next_over", ["socket", "http"])
async def test_a_stored_response_is_continued_by_its_real_id(start, next_over):
    rig = await start(playing(CUT_CALL, Act(again(CALL)), Act(again(ANSWER, 3))))
    async with talking(rig) as talk:
        turn = await talk.ask(store=True)
        assert turn.id == "resp_1"
        if next_over == "socket":
            assert (await talk.ask(store=True, previous_response_id=turn.id)).completed
        else:
            await rig.ask("responses", previous_response_id=turn.id)
    last = rig.provider.received[-1]
    assert (last.message or last.json)["previous_response_id"] == "resp_2"


async def test_a_response_recovered_over_http_is_continued_on_a_socket(start):
    rig = await start(playing(CUT_CALL, Act(again(CALL)), Act(again(ANSWER, 3))))
    await rig.ask("responses")
    async with talking(rig) as talk:
        await talk.create(store=True, previous_response_id="resp_1")
        turn = await talk.hear()
    assert turn[-1]["error"]["message"] == "No response resp_2."  # the script keeps only a socket's


@pytest.mark.parametrize("next_over", ["socket", "lane", "http"])
async def test_a_sealed_fragment_does_not_reach_the_provider(start, next_over):
    rig = await start(playing(Act(CALL, Fault("reset", "thinking")), Act(again(CALL)), Act(again(ANSWER, 3))))
    async with talking(rig) as talk:
        history = [said("Hello"), *(await talk.ask()).items]
        assert [item["id"] for item in history[1:]] == ["rs_1", "rs_2", "fc_2"]
        if next_over == "http":
            await rig.ask("responses", input=history, store=False)
        else:
            await talk.ask(input=history, **({"stream_id": "a"} if next_over == "lane" else {}))
    assert [item.get("id") for item in rig.provider.received[-1].json["input"]] == [None, "rs_2", "fc_2"]


async def test_a_cut_text_is_finished_and_our_note_stays_out_of_the_next_turn(start):
    long = Reply(text=" ".join(f"word{number}" for number in range(200)))

    def script(request):
        number = len(provider.received)
        return Act(numbered(long, number), Fault("reset", 150) if number == 1 else None)

    rig = await start(provider := Provider(script, sockets=True))
    async with talking(rig) as talk:
        turn = await talk.ask()
        await talk.ask("more", previous_response_id=turn.id)
    assert turn.text == long.text
    assert text_to_copy(provider.received[1])
    question, answer, more = provider.received[2].json["input"]
    assert [question, more] == [said("Hello"), said("more")]
    assert answer["content"][0]["text"] == long.text


@pytest.mark.parametrize(("how", "code"), [("reset", 1006), ("close", 1000)])
async def test_a_turn_whose_input_is_too_large_to_keep_closes_as_it_would_have(start, how, code):
    limits = {"request_size": "64KiB", "requests_size": "64KiB"}
    rig = await start(playing(Act(CALL), Act(again(CALL), Fault(how, "tool"))), top={"limits": limits})
    async with talking(rig) as talk:
        turn = await talk.ask(previous_response_id=(await talk.ask("a" * 40_000)).id)
    assert turn.closed_with == code
    assert turn.arguments == ""
    assert "error" not in turn.types
    assert (await rig.record(2)).reason == "socket_state"


async def test_a_request_with_side_effects_is_not_sent_again(start):
    rig = await start(playing(Act(CALL, Fault("reset", "request"))))
    async with talking(rig) as talk:
        turn = await talk.ask(conversation="conv_1")
    assert turn == []
    assert turn.closed_with == 1006
    assert rig.requests == [1]


async def test_a_wrapped_rate_limit_is_waited_out(start):
    rig = await start(playing(Act(status=429, headers={"retry-after-ms": "300"}), Act(ANSWER)))
    async with talking(rig) as talk:
        assert (await talk.ask()).text == ANSWER.text
    first, second = rig.provider.received
    assert second.time - first.time >= 0.3


async def test_a_wrapped_refusal_arrives_as_it_came_and_the_socket_stays(start):
    rig = await start(playing(Act(status=400, headers={"x-own": "1"}), Act(ANSWER)))
    async with talking(rig) as talk:
        refused = await talk.ask()
        assert (await talk.ask()).completed
    error = {"message": "scripted 400"}
    assert refused == [{"type": "error", "status": 400, "error": error, "headers": {"x-own": "1"}}]
    assert rig.provider.upgrades == 1
    assert (await rig.record()).outcome == "provider_error"


async def test_a_failed_response_arrives_as_it_came_and_the_socket_stays(start):
    created = events_of(ANSWER)[0]
    error = {"code": "context_length_exceeded", "message": "Too long."}
    failed = {"type": "response.failed", "response": created["response"] | {"error": error}}
    pieces = [Piece("text", APIS["responses"].frame(event)) for event in (created, failed)]
    rig = await start(playing(Act(pieces=pieces), Act(ANSWER)))
    async with talking(rig) as talk:
        assert await talk.ask() == [created, failed]
        assert (await talk.ask()).completed
    assert rig.provider.upgrades == 1


async def test_a_socket_that_has_had_its_hour_is_replaced(start):
    error = {"code": "websocket_connection_limit_reached", "type": "invalid_request_error"}
    expired = Act(status=400, body=json.dumps({"error": error}).encode())
    rig = await start(playing(Act(CALL), expired, Act(again(ANSWER))))
    async with talking(rig) as talk:
        turn = await talk.ask(previous_response_id=(await talk.ask()).id)
    assert turn.text == ANSWER.text


async def test_a_socket_that_is_lost_between_turns_is_replaced(start):
    rig = await start(playing(Act(CALL, Fault("reset", "after_terminal")), Act(again(ANSWER))))
    async with talking(rig) as talk:
        first = await talk.ask()
        await rig.provider.received[0].ended.wait()
        await asyncio.sleep(0.1)
        turn = await talk.ask(previous_response_id=first.id)
    assert turn.text == ANSWER.text
    assert len(rig.provider.received[1].json["input"]) == 4


async def test_an_upstreams_own_goodbye_reaches_the_client(start):
    rig = await start(playing(Act(CALL, Fault("close", "after_terminal"))))
    async with talking(rig) as talk:
        assert (await talk.ask()).completed
        assert (await talk.hear()).closed_with == 1000


async def test_a_fallback_with_no_socket_answers_over_http_and_the_conversation_comes_back(start):
    primary = playing(Act(CALL), *[Act(status=503)] * 50)
    rig = await start(primary, fallbacks=[[Act(again(CALL))]])
    async with talking(rig) as talk:
        turn = await talk.ask("two", previous_response_id=(await talk.ask()).id)
        assert turn.arguments == ARGUMENTS
        primary.script = lambda _: Act(again(ANSWER, 3))
        rig.providers[1].script = primary.script
        assert (await talk.ask("three", previous_response_id=turn.id)).text == ANSWER.text
    posted = rig.providers[1].received[0]
    assert posted.method == "POST"
    assert posted.json["stream"] is True
    assert "type" not in posted.json
    assert [item.get("content") for item in posted.json["input"]] == ["Hello", None, "two"]
    last = max((*primary.received, *rig.providers[1].received), key=lambda request: request.time)
    assert [item.get("call_id") for item in last.json["input"] if "call_id" in item] == ["call_1", "call_2"]


async def test_the_routes_model_is_set_and_turns_stay_short(start):
    rig = await start(playing(Act(CALL), Act(again(CALL))), upstreams=[{"model": "other"}])
    async with talking(rig) as talk:
        await talk.ask("two", previous_response_id=(await talk.ask()).id)
    assert [request.message["model"] for request in rig.provider.received] == ["other", "other"]
    assert [("stream" in request.message) for request in rig.provider.received] == [False, False]
    assert rig.provider.received[1].message["input"] == [said("two")]


async def test_a_stall_gets_a_second_socket_and_the_first_is_closed(start):
    rig = await start(
        playing(Act(CALL, Fault("stall", "thinking")), Act(again(CALL))), timeouts={"idle": 0.2}
    )
    async with talking(rig) as talk:
        assert (await talk.ask()).arguments == ARGUMENTS
        await asyncio.wait_for(rig.provider.received[0].ended.wait(), 5)


async def test_an_outage_at_the_handshake_is_waited_out_by_the_first_turn(start):
    provider, refusals = playing(Act(ANSWER)), [529, 529]

    async def handler(request):
        return web.Response(status=refusals.pop()) if refusals else await provider.handle(request)

    async with talking(await start(handler)) as talk:
        assert (await talk.ask()).text == ANSWER.text


@pytest.mark.parametrize("status", [401, 404, 426, 429, 500])
async def test_any_other_refusal_of_the_handshake_reaches_the_client(start, status):
    async def handler(request):
        return web.Response(status=status)

    with pytest.raises(Exception, match=str(status)):
        async with talking(await start(handler)):
            pass


async def test_a_client_that_waits_gets_keepalives_and_pongs(start, monkeypatch):
    monkeypatch.setattr(pacing, "KEEPALIVE_EVERY", 0.05)
    monkeypatch.setattr(pacing, "EARLY_HEADERS_AFTER", 0.05)
    rig = await start(playing(Act(status=429, headers={"retry-after": "30"})), retry={"wait": "1m"})
    async with talking(rig, autoping=False) as talk:
        await talk.create()
        assert await talk.hear(until=["keepalive"]) == [{"type": "keepalive"}]
        await talk.socket.ping(b"there?")
        while (message := await talk.socket.receive(5)).type is WSMsgType.TEXT:
            pass
    assert message.data == b"there?"


async def test_a_client_that_leaves_ends_the_generation(start):
    rig = await start(playing(Act(CALL, Fault("stall", "tool"))))
    async with talking(rig) as talk:
        await talk.create()
        await talk.hear(until=["response.created"])
    await asyncio.wait_for(rig.provider.received[0].ended.wait(), 5)
    assert (await rig.record()).outcome == "client_left"


@pytest.mark.parametrize("second", [Act(again(CALL)), Act(status=400)], ids=["recovered", "refused"])
async def test_a_turns_capture_can_be_verified(start, tmp_path, second):
    journal = {"store": str(tmp_path / "journal"), "capture": True}
    rig = await start(playing(Act(CALL, Fault("reset", "thinking")), second), top={"journal": journal})
    async with talking(rig) as talk:
        await talk.ask()
    record = await rig.record()
    await rig.proxy.services.journal.flush()
    command = [sys.executable, "-m", "unbroken", "verify", record.id, "--journal", journal["store"]]
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0


async def test_a_slow_reader_gets_everything(start):
    long = Reply(text=" ".join(["x" * 20_000] * 200))
    rig = await start(playing(Act(long)))
    async with talking(rig, max_msg_size=0) as talk:
        await talk.create()
        await asyncio.sleep(0.5)
        assert (await talk.hear()).text == long.text


async def test_events_wake_no_task(start, monkeypatch):
    receive, woken = UpstreamSocket.receive, []
    monkeypatch.setattr(UpstreamSocket, "receive", lambda socket: woken.append(1) or receive(socket))
    reply = Reply(text="word " * 60)
    rig = await start(playing(Act(reply, pace=0.001)))
    async with talking(rig) as talk:
        assert (await talk.ask()).text == reply.text
    assert len(woken) < 10


async def test_a_bug_in_the_read_callback_is_not_taken_for_a_cut(start, monkeypatch):
    monkeypatch.setattr(ResponseReader, "_note_end", lambda *_: 1 / 0)
    rig = await start(playing(Act(ANSWER, pace=0.001)))
    async with talking(rig) as talk:
        assert not (await talk.ask()).completed
    assert (await rig.record()).reason == "internal"
    assert rig.requests == [1]


async def test_a_picture_arrives_whole_and_is_whole_in_a_rebuilt_input(start):
    drawn = {"type": "image_generation_call", "result": "A" * (2 << 20)}
    created, *_, completed = events_of(ANSWER)
    completed["response"]["output"] = [drawn]
    pieces = [Piece("text", APIS["responses"].frame(event)) for event in (created, completed)]
    rig = await start(playing(Act(pieces=pieces), CUT_CALL, Act(again(CALL))))
    async with talking(rig, max_msg_size=0) as talk:
        first = await talk.ask()
        assert first[-1] == completed
        assert (await talk.ask(previous_response_id=first.id)).completed
    assert drawn in rig.provider.received[-1].message["input"]


@pytest.mark.parametrize(
    "events",
    [
        b'data: {"a":\ndata: {}}\n\n',
        b"data: {}\n\n: keep-alive\n\ndata: {}\n\n",
        b"data: {}\n\ndata: [DONE]\n\ndata: {}\n\n",
    ],
)
def test_events_in_any_other_form_than_ours_are_left_to_the_framer(events):
    assert as_messages(events) is None


async def test_the_rest_of_a_replaced_attempts_error_is_not_taken_for_the_next_turns_answer(start):
    created = events_of(ANSWER)[0]
    error = {"code": "server_error", "message": "Overloaded"}
    failed = {"type": "response.failed", "response": {**created["response"], "error": error}}

    async def handler(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            for event in (created, {"type": "error", "error": error}, failed):
                await socket.send_json(event)
        return socket

    rig = await start(handler, fallbacks=[[Act(ANSWER)]])
    async with talking(rig) as talk:
        assert (await talk.ask()).completed
        await rig.record()
        assert (await talk.ask()).completed


async def test_pings_are_answered_while_a_message_waits_for_a_turn(start):
    rig = await start(playing(Act(status=503)), fallbacks=[[Act(ANSWER, Fault("stall", "headers"))]])
    async with talking(rig, autoping=False) as talk:
        await talk.create()
        await until(lambda: rig.providers[1].received)
        await talk.create("two")
        await talk.socket.ping(b"there?")
        async with asyncio.timeout(5):
            while (message := await talk.socket.receive()).type is WSMsgType.TEXT:
                pass
    assert message.type is WSMsgType.PONG
    assert message.data == b"there?"


PI = {"User-Agent": "pi (linux 6.1; x64)"}
COPILOT = {"User-Agent": "copilot/1.0.0 (linux v24.0.0)"}


@pytest.mark.parametrize(("code", "next_upgrade"), [(1009, 101), (1011, 101), (1011, 429), (1011, 503)])
async def test_sockets_that_never_answer_are_left_to_a_client_that_has_http(start, code, next_upgrade):
    upgrades = []

    async def handler(request):
        upgrades.append(request)
        if len(upgrades) > 1 and next_upgrade != 101:
            return web.Response(status=next_upgrade)
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.receive()
        await socket.close(code=code)
        return socket

    rig = await start(handler, retry={"wait": "1m"})
    async with talking(rig, PI) as talk:
        turn = await talk.ask()
    assert (turn, turn.closed_with) == ([], code)
    assert len(upgrades) <= 3
    assert (await rig.record()).reason == "clients_remedy"


async def test_a_limit_on_sockets_is_left_to_the_fallback_if_there_is_one(start):
    async def handler(request):
        return web.Response(status=429)

    async with talking(await start(handler, fallbacks=[[Act(ANSWER)]])) as talk:
        assert (await talk.ask()).text == ANSWER.text


@pytest.mark.parametrize("agent", [PI, COPILOT], ids=["pi", "copilot"])
async def test_the_second_socket_that_is_lost_before_any_output_closes_the_clients(start, agent):
    rig = await start(playing(*[Act(ANSWER, Fault("reset", 1))] * 3, Act(ANSWER)), retry={"wait": "1m"})
    async with talking(rig, agent) as talk:
        assert (await talk.ask()).closed_with == 1006
    assert rig.requests == [2]


async def test_lost_sockets_are_an_outage_for_any_other_client(start):
    rig = await start(playing(*[Act(ANSWER, Fault("reset", 1))] * 3, Act(ANSWER)), retry={"wait": "1m"})
    async with talking(rig) as talk:
        assert (await talk.ask()).text == ANSWER.text
