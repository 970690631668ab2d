"""`models` chooses the upstreams for a request, and their names for its model."""

import re

import pytest

from tests.support.rig import ANSWER
from unbroken.commands.check import describe
from unbroken.config import ConfigError, parse
from unbroken.faults.provider import Act

MODELS = {"big-1": "exact", "big-*": "their-*-v1", "*-mini": "small"}


@pytest.mark.parametrize(
    ("asked", "beside", "sent"),
    [
        ("big-1", {}, "exact"),
        ("big-2.5", {}, "their-2.5-v1"),
        ("big-mini", {}, "their-mini-v1"),
        ("o-mini", {}, "small"),
        ("other", {"model": "rest"}, "rest"),
        ("not-big-1", {}, None),
    ],
)
async def test_the_first_match_names_the_model(start, asked, beside, sent):
    rig = await start(
        Act(status=503), fallbacks=[[Act(ANSWER)]], upstreams=[{}, {"models": MODELS, **beside}]
    )
    result = await rig.ask(model=asked)
    assert [received.json["model"] for received in rig.providers[1].received] == ([sent] if sent else [])
    assert result.status == (200 if sent else 503)


async def test_a_model_in_the_path_is_renamed_there(start):
    rig = await start(Act(ANSWER), upstreams=[{"models": MODELS}])
    await rig.send("POST", "/v1beta/models/big-2:generateContent", json={"contents": []})
    assert rig.provider.received[0].target == "/v1beta/models/their-2-v1:generateContent"
    assert rig.provider.received[0].json == {"contents": []}


async def test_the_first_upstream_is_skipped_too_even_by_a_request_with_side_effects(start):
    rig = await start(Act(ANSWER), fallbacks=[[Act(ANSWER)]], upstreams=[{"models": MODELS}])
    assert (await rig.ask("responses", model="other", background=True)).says(ANSWER)
    await rig.send("GET", "/v1/models")
    assert [received.method for received in rig.provider.received] == ["GET"]


async def test_a_model_that_no_upstream_serves_is_named(start):
    rig = await start(Act(ANSWER), upstreams=[{"models": MODELS}])
    result = await rig.ask("anthropic", model="other")
    assert result.status == 404
    assert "serves the model 'other'" in result.json["error"]["message"]


def chain(second, top=""):
    return parse(f"{top}\nroutes: {{a: {{upstreams: [https://a.example, {second}]}}}}".encode())


VERTEX = "url: https://v.example/projects/p/locations/global, platform: vertex"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{url: https://b.example, platform: bedrok}", "did you mean 'bedrock'?"),
        ("{url: https://b.example, platform: bedrock}", "add 'sigv4: true', or api_key"),
        ("{url: https://b.example, platform: azure}", "add api_key"),
        ("{url: https://b.example, platform: azure, sigv4: us-east-1}", "is for AWS"),
        ("{url: https://b.example, platform: vertex}", "must end in the project and location"),
        ("{url: https://b.example, models: opus}", "or use model"),
        ("{url: https://b.example, models: [a, b]}", "must be a section"),
        ("{url: https://b.example, models: {}}", "no request would come here"),
        ("{url: https://b.example, models: {a: b*}}", "and there is none"),
        ("{url: https://b.example, models: {a*b*: c}}", "may hold one '*'"),
        ("{url: https://b.example, models: {a: }}", "has no value"),
    ],
)
def test_mistakes_are_named(second, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        chain(second)


def test_googles_credentials_are_not_offered_to_the_network():
    with pytest.raises(ConfigError, match="anyone could spend"):
        chain(f"{{{VERTEX}}}", top="listen: 0.0.0.0:8741")


def test_check_shows_them():
    shown = describe(chain(f"{{{VERTEX}, models: {{claude-*: claude-*@default}}}}"))
    assert "platform=vertex with Google's default credentials\n     claude-* -> claude-*@default\n" in shown
    assert "other models skip it" in shown
