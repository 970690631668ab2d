"""pytest loads this wherever unbroken is installed, so it imports nothing until a fixture is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

import unbroken

if TYPE_CHECKING:
    from unbroken.testing import ScriptedProvider


@pytest.fixture
def scripted_provider() -> Iterator["ScriptedProvider"]:
    """A running `unbroken.testing.ScriptedProvider`. Tell it what to do with `play`."""
    from unbroken.testing import ScriptedProvider

    with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
def unbroken_proxy(scripted_provider: "ScriptedProvider") -> Iterator["unbroken.Proxy"]:
    """A proxy on default settings in front of `scripted_provider`, with no journal."""
    with unbroken.serve(upstream=scripted_provider.url, journal=False) as proxy:
        yield proxy
