"""A key in the wrong place never reaches the message about it."""

import pytest
from click.testing import CliRunner

from unbroken.cli import main
from unbroken.config import ConfigError, parse

KEYS = ["sk-proj-hunter", "AIzaSyHunter", "hunter4f9c0d2e7b1a8356"]
ANY_TEXT = ["hunter", "hunter/two+three=="]


def upstream(text):
    return "routes: {a: {upstreams: [{url: 'https://a.test', " + text + "}]}}"


def message_for(text):
    with pytest.raises(ConfigError) as caught:
        parse(text.encode())
    return str(caught.value)


@pytest.mark.parametrize("key", KEYS + ANY_TEXT)
@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (upstream("api_key:KEY"), "api_key: needs a colon and a space"),
        (upstream("api_key=KEY"), "api_key: needs a colon and a space"),
        (upstream("api_key KEY"), "api_key: needs a colon and a space"),
        (upstream("headers: {Authorization:Bearer KEY}"), "Authorization: needs a colon and a space"),
        (upstream("headers: {x-api-key:KEY}"), "x-api-key: needs a colon and a space"),
        (upstream("api_key_file: KEY"), "takes a file's path"),
        (upstream("api_key: *KEY"), "not valid YAML"),
        (upstream("api_key: !KEY!x y"), "not valid YAML"),
        ("access_token_file: KEY", "takes a file's path"),
        ("access_token_file: ~KEY", "takes a file's path"),
        ("access_token:KEY", "must be a section"),
        ("drain: 5s\n  access_token:KEY", "is not a duration"),
    ],
)
def test_whatever_is_given_as_a_credential_stays_out(text, advice, key):
    message = message_for(text.replace("KEY", key))
    assert advice in message
    assert "hunter" not in message.lower()


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("text", [upstream("KEY"), upstream("ca_file: KEY"), "listen: KEY", "KEY: 1"])
def test_what_looks_like_a_key_stays_out_wherever_it_is(text, key):
    assert "hunter" not in message_for(text.replace("KEY", key)).lower()


@pytest.mark.parametrize(
    "variable", ["UNBROKEN_API_KEY_FILE", "UNBROKEN_ACCESS_TOKEN_FILE", "UNBROKEN_LISTEN"]
)
def test_a_key_in_the_wrong_variable_stays_out(variable):
    result = CliRunner().invoke(main, ["serve", "--upstream", "http://127.0.0.1:1"], env={variable: KEYS[0]})
    assert result.exit_code
    assert variable.removeprefix("UNBROKEN_").lower().replace("_", "-") in result.output
    assert "hunter" not in result.output
