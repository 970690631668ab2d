"""Both shapes, against a real kube-apiserver under the restricted Pod Security level."""

import json
import re

import pytest
import yaml

from tests.deploy.charts import EVERYTHING, KEYED, PLAIN_SIDECAR, find, gateway, sidecar
from tests.deploy.cluster import restricted_cluster
from tests.support.programs import ROOT

pytestmark = pytest.mark.xdist_group("apiserver")
MONITORED = {"monitoring": {"monitor": "PodMonitor", "rules": True}}
OWN_REDIS = {"redis": {"url": {"name": "redis", "key": "url"}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with restricted_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("unbroken", {}),
        ("true", EVERYTHING),
        ("1." + "0" * 51, EVERYTHING),
        ("llm", MONITORED | OWN_REDIS | {"image": {"digest": "sha256:" + "0" * 64}}),
    ],
    ids=["defaults", "everything", "longest name", "own Redis"],
)
def test_the_gateway_is_admitted(cluster, release, values):
    assert cluster.complaints(gateway(values, release)) == ""


@pytest.mark.parametrize("values", [{}, KEYED | MONITORED | OWN_REDIS], ids=["defaults", "everything"])
def test_a_chart_with_the_sidecar_is_admitted(cluster, tmp_path, values):
    assert cluster.complaints(sidecar(tmp_path, values)) == ""


def test_the_plain_sidecar_is_admitted(cluster):
    assert cluster.complaints(PLAIN_SIDECAR.read_text()) == ""


def test_the_examples_in_the_docs_are_admitted(cluster):
    page = (ROOT / "docs/kubernetes.md").read_text()
    five_lines, values = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    assert cluster.complaints(gateway(values)) == ""

    deployment = find(PLAIN_SIDECAR.read_text(), "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    # The restricted level asks this of every container, and five lines leave it to the reader.
    pod["initContainers"] = [five_lines[0] | {"securityContext": pod["containers"][0]["securityContext"]}]
    assert cluster.complaints(json.dumps(deployment)) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "violate PodSecurity"),
        ("- restartPolicy: Always", "- tty: false", "startupProbe: Forbidden"),
        ("podMetricsEndpoints", "endpoints", "unknown field"),
    ],
)
def test_this_cluster_would_notice_a_mistake(cluster, tmp_path, right, wrong, complaint):
    assert complaint in cluster.complaints(sidecar(tmp_path, MONITORED).replace(right, wrong))
