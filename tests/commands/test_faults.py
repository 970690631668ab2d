"""`unbroken faults` with no provider behind it."""

from contextlib import contextmanager
from subprocess import PIPE

import pytest

from tests.support.agents import offering_tools
from tests.support.journal import unbroken
from tests.support.programs import UNBROKEN, process
from tests.support.rig import MAIN_APIS


@contextmanager
def faults(*flags):
    with process(*UNBROKEN, "faults", "--listen", 0, *flags, stdout=PIPE, text=True) as child:
        *_, advice = (child.stdout.readline() for _ in range(3))
        yield advice.split()[-1]


async def test_a_cut_after_a_lead_in_needs_the_default_hold(start):
    with faults("--cut", "after-lead-in", "--rate", 1) as url:
        for api in MAIN_APIS:
            rig = await start(url, hold="tools")
            result = await rig.ask(api, **offering_tools(api))
            assert (result.loud, result.heard.text) == (True, "I will call a tool first.")
        assert (await rig.ask()).heard.text.endswith("it came whole.")


async def test_a_status_comes_in_the_apis_own_shape(start):
    with faults("--how", 429, "--rate", 1) as url:
        results = [await (await start(url)).ask(api) for api in ("anthropic", "chat", "responses")]
    assert {(each.status, each.json["error"]["type"]) for each in results} == {(429, "rate_limit_error")}
    assert results[1].json["error"]["code"] == "rate_limit_exceeded"


async def test_a_call_that_is_not_streamed_is_cut_half_way(start):
    with faults("--cut", "body", "--how", "close", "--rate", 0.5, "--seed", 1) as url:
        rig = await start(url)
        assert (
            (await rig.ask(stream=False)).json["choices"][0]["message"]["content"].endswith("it came whole.")
        )
    assert [(a.cause, a.phase) for a in (await rig.record()).attempts] == [
        ("early_end", "body"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--how", "200"], "400 to 599"), (["--how", "pings", "--cut", "body"], "sends events")],
)
async def test_mistakes_are_named(flags, complaint):
    assert complaint in (await unbroken("faults", *flags)).stderr
