import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.programs import ROOT


def test_each_lower_bound_is_the_version_that_make_test_lowest_runs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = {
        canonicalize_name(requirement.name): min(Version(bound.version) for bound in requirement.specifier)
        for requirement in (Requirement(line) for lines in lists for line in lines)
    }
    locked = dict(re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / "locks" / "lowest.txt").read_text()))
    assert {name: Version(locked.get(name, "0")) for name in bounds} == bounds
