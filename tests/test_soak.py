"""A short soak, so that the long one (`make soak`) keeps working."""

import sys
from pathlib import Path

import pytest

import unbroken
from benchmarks.soak.cases import Case
from benchmarks.soak.run import Soak
from benchmarks.soak.sabotage import SABOTAGES
from benchmarks.soak.script import Script
from unbroken.faults.scripts import EVERY_API


def fails_without_a_wait(number):
    case = Case.numbered(number)
    acts = [Script(case, attempt).attempt() for attempt in range(4)]
    return not case.route.hedged and (acts[0].how or acts[0].flaw) and all(act.how != "stall" for act in acts)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_short_soak_finds_no_fault_and_its_sabotages_still_apply():
    soak = Soak(list(filter(fails_without_a_wait, range(1500))), say=print)
    assert await soak.run(thorough=False) == []
    assert {api for kind, api in soak.features if kind == "recovered in"} == set(EVERY_API)
    for sabotage in SABOTAGES:
        source = (Path(unbroken.__file__).parent / sabotage.file).read_text()
        assert source.count(sabotage.right) == 1, sabotage.name
