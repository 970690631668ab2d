"""Live events, advice, and the page in a real browser."""

import json

import pytest
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from tests.support.programs import program
from tests.support.rig import ANSWER, CALL, again
from unbroken.config import Address
from unbroken.faults.provider import Act, Fault
from unbroken.journal.advice import advise
from unbroken.recovery.failures import Cause, Reason
from unbroken.telemetry.record import AttemptRecord, Outcome, Record

TOKEN = "fake-access-token"


async def events(response):
    async for line in response.content:
        if line.startswith(b"event: "):
            yield line[7:].strip().decode(), json.loads((await response.content.readline())[6:])


async def test_events_tell_each_stage_and_the_end(start):
    rig = await start(Act(CALL, Fault("reset", "tool"), pace=0.01), Act(again(ANSWER), pace=0.01))
    async with rig.session.get(f"{rig.server.url}/_unbroken/events") as response:
        result, stages = await rig.ask(), []
        async for name, data in events(response):
            if name == "end":
                break
            stages += [data["stage"]] * (name == "stage")
    assert stages == [stage for _, stage in (await rig.record()).stages]
    assert {"waiting", "backing_off", "answering"} <= set(stages)
    assert (data["id"], data["outcome"]) == (result.headers["Unbroken-Request-Id"], "recovered")


@pytest.mark.parametrize(("how", "alive"), [("pings", True), ("stall", False)])
async def test_checkpoints_tell_progress_from_activity(start, how, alive):
    rig, seen = await start(Act(ANSWER, Fault(how, "thinking"), pace=0.05)), []
    async with rig.session.get(f"{rig.server.url}/_unbroken/events") as response, rig.open():
        async for name, data in events(response):
            if name == "checkpoint":
                seen.append((data["output_advanced"], data["connection_alive"]))
                if (data["since_output"] or 0) > 0.6 and seen[-1] == (False, alive):
                    break
    assert (True, True) in seen
    assert (data["since_bytes"] < data["since_output"]) == alive


@pytest.mark.parametrize("page", ["", "status", "events"])
async def test_off_loopback_the_pages_need_the_token(start, page):
    rig = await start(Act(ANSWER), top={"access_token": TOKEN})
    rig.proxy.configure(replace(rig.proxy.config, listen=Address("0.0.0.0")))  # the socket stays on loopback
    for headers, status in (({}, 401), ({"Unbroken-Token": "wrong"}, 401), ({"Unbroken-Token": TOKEN}, 200)):
        async with rig.session.get(f"{rig.server.url}/_unbroken/{page}", headers=headers) as response:
            assert response.status == status


def cut_at(age):
    attempt = AttemptRecord("gateway", 0, age, cause=Cause.RESET, transient=True)
    return Record("ub_1", 0, "POST", attempts=[attempt], outcome=Outcome.RECOVERED)


@pytest.mark.parametrize(
    ("ages", "findings"),
    [
        ([60.0, 60.2, 59.9, 17.0], ["Cuts cluster at 60 s: a hop has a timeout"]),
        ([60.0, 60.2], []),
        ([0.1, 0.1, 0.1], []),
        ([60.0, 60.1, 60.2, *range(10, 200, 13)], []),
    ],
)
def test_a_timeout_is_blamed_only_for_a_real_cluster(ages, findings):
    assert [advice.finding for advice in advise([cut_at(age) for age in ages])] == findings


def test_holding_is_advised_only_where_it_would_have_helped():
    def failed(reason=Reason.COMMITTED, hold="tools", **fields):
        return Record(
            "ub_1", 0, "POST", streaming=True, hold=hold, outcome=Outcome.FAILED, reason=reason, **fields
        )

    beyond_help = failed(Reason.PROVIDER_TOOL), failed(hold="all")
    found = advise([failed(), failed(), failed(hold_lifted="hold_size"), *beyond_help])
    assert [advice.finding for advice in found] == [
        "2 failed turns would have been recovered by hold: all",
        "1 failed turn would have been recovered by hold: all with a higher limits.hold_size",
    ]


async def test_the_page_empty_then_busy(start):
    markup = "<img src=x onerror=alert(1)>"
    acts = Act(ANSWER, Fault("reset", "thinking")), Act(again(ANSWER)), Act(ANSWER, Fault("close", "text"))
    rig = await start(*acts, Act(ANSWER, Fault("pings", "thinking")), top={"journal": False})
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page, complaints, fetched = await browser.new_page(), [], set()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: fetched.add(request.url))
        expect.set_options(timeout=30_000)
        await page.goto(f"{rig.server.url}/_unbroken")
        await expect(page.locator("#recent")).to_contain_text("No turns yet")

        await rig.ask(model=markup)
        await rig.ask()
        async with rig.open():
            await expect(page.locator("#live")).to_contain_text("Connection alive, no output for")
            await expect(page.locator("#recent .pill")).to_have_text(["failed", "recovered"])
        recovered = page.locator("#recent details", has_text=markup)
        await expect(recovered.locator(".attempt")).to_have_count(2)
        await recovered.locator("summary").click()
        await expect(recovered.locator("li").first).to_be_visible()
        await expect(page.locator("#advice")).to_contain_text("1 failed turn would have been recovered")
        await expect(page.locator("#cuts")).to_contain_text("reset in thinking1 of 1")
        await expect(page.locator("#breakers")).to_contain_text(markup)
        assert (await page.locator("img").count(), complaints) == (0, [])
        assert all(url.startswith((rig.server.url, "data:")) for url in fetched)
        await browser.close()
