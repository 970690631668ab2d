"""What the chart renders, and what it refuses to."""

import subprocess

import pytest
import yaml

from tests.deploy.charts import (
    CHART,
    EVERYTHING,
    KEYED,
    PLAIN_SIDECAR,
    HelmError,
    find,
    gateway,
    helm,
    pod_of,
    sidecar,
    variables_of,
)
from tests.support.programs import ROOT, UNBROKEN
from tests.support.rig import ANSWER
from unbroken import __version__
from unbroken.faults.provider import Act


def mount(manifest, name, folder):
    """Fill `folder` as the kubelet would fill the proxy's volume. Returns the configuration file."""
    [volume] = [v for v in pod_of(manifest, name)["spec"]["volumes"] if v["name"] == "unbroken-config"]
    files = {}
    for source in volume["projected"]["sources"]:
        if secret := source.get("secret"):
            files |= {item["path"]: f"fake-{secret['name']}-{item['key']}" for item in secret["items"]}
        else:
            files |= find(manifest, "ConfigMap", source["configMap"]["name"])["data"]
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    return folder / "unbroken.yaml"


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"mode": "sidecar"}], ids=["defaults", "all", "sidecar"])
def test_strict_lint_passes(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 3}, "replica"),
        ({"autoscaling": {"enable": True}}, "enable"),
        ({"config": {"defaults": {"hodl": "all"}}}, "hodl"),
        ({"config": {"drain": "1h"}}, "drain"),
        ({"config": {"access_token": "fake"}}, "access_token"),
        ({"drainSeconds": "10m"}, "drainSeconds"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"podLabels": {"spot": False}}, "spot"),
        ({"keys": {"openai": {"name": "keys"}}}, "openai"),
        (KEYED, "set accessToken"),
        ({"config": {"routes": {"a": {"upstreams": [{"api_key": "fake"}]}}}}, "readable in a ConfigMap"),
        (
            {"config": {"routes": {"a": {"upstreams": [{"headers": {"A": "b", "X-Key": "fake"}}]}}}},
            "readable in a",
        ),
        ({"config": {"routes": {"a": {"upstreams": [{"API-Key": "fake"}]}}}}, "readable in a ConfigMap"),
        ({"config": {"routes": {"a": {"upstreams": [{"API_KEY_FILE": "key"}]}}}}, "set accessToken"),
        ({"config": {"journal": False}, "redis": {"enabled": True}}, "remove one of them"),
        ({"config": {"journal": {"store": "a.db"}}, "redis": {"enabled": True}}, "remove one of them"),
        ({"config": {"journal": "redis://:fake@redis"}}, "readable in a ConfigMap"),
        ({"config": {"routes": {"a": {"upstreams": [{"sigv4": "us-east-1"}]}}}}, "set accessToken"),
        ({"mode": "sidecar", "redis": {"enabled": True}}, "redis.enabled is for a gateway"),
        ({"mode": "sidecar", "monitoring": {"monitor": "ServiceMonitor"}}, "has no Service"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        gateway(values)


def test_the_chart_keeps_up_with_the_proxy():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize("shape", ["defaults", "everything", "sidecar"])
def test_the_rendered_configuration_passes_unbroken_check(shape, tmp_path):
    if shape == "sidecar":
        file = mount(sidecar(tmp_path, KEYED), "agent", tmp_path)
    else:
        file = mount(gateway(EVERYTHING if shape == "everything" else {}), "unbroken", tmp_path)
    check = subprocess.run([*UNBROKEN, "check", file], capture_output=True, text=True)
    assert (check.returncode, check.stderr) == (0, "")
    assert "/openai " in check.stdout


async def test_the_gateway_answers_to_its_services_names(launch, provide, tmp_path):
    _, url = await provide(Act(ANSWER))
    manifest = gateway({"config": {"routes": {"main": url}, "allowed_hosts": ["llm.example.com"]}})
    proxy = await launch("--config", mount(manifest, "unbroken", tmp_path))
    service = ["unbroken", "unbroken.agents", "unbroken.agents.svc", "unbroken.agents.svc.cluster.local"]
    for host in [*service, "llm.example.com"]:
        assert (await proxy.ask(headers={"Host": f"{host}:8741"}, route="/main")).says(ANSWER)
    assert (await proxy.ask(headers={"Host": "other.example.com"}, route="/main")).status == 403


async def test_the_gateway_swaps_its_token_for_the_key_in_a_secret(launch, provide, tmp_path):
    provider, url = await provide(Act(ANSWER))
    routes = {"openai": {"upstreams": [{"url": url, "api_key_file": "keys/openai"}]}}
    manifest = gateway(
        KEYED | {"config": {"routes": routes}, "accessToken": {"name": "gate", "key": "token"}}
    )
    [container] = pod_of(manifest)["spec"]["containers"]
    variables = {name: value for name, value in variables_of(container).items() if "LISTEN" not in name}
    proxy = await launch(**variables | {"UNBROKEN_CONFIG": str(mount(manifest, "unbroken", tmp_path))})
    assert (await proxy.ask(route="/openai")).status == 401
    assert (await proxy.ask(headers={"Authorization": "Bearer fake-gate-token"}, route="/openai")).says(
        ANSWER
    )
    assert provider.received[0].headers["Authorization"] == "Bearer fake-provider-keys-openai"


def test_values_arrive_as_they_were_written():
    manifest = gateway(EVERYTHING)
    pod = pod_of(manifest, "unbroken")
    [container] = pod["spec"]["containers"]
    assert container["image"] == "registry.example.com/unbroken:1.10"
    assert container["env"][-1:] == EVERYTHING["env"]
    assert pod["metadata"]["annotations"] == EVERYTHING["podAnnotations"]
    assert pod["metadata"]["labels"]["team"] == "0x10"
    for key in ("nodeSelector", "tolerations", "priorityClassName", "serviceAccountName", "imagePullSecrets"):
        assert pod["spec"][key] == EVERYTHING[key]
    assert container["envFrom"] == EVERYTHING["envFrom"]
    assert container["volumeMounts"][-1:] == EVERYTHING["extraVolumeMounts"]
    assert pod["spec"]["volumes"][-1:] == EVERYTHING["extraVolumes"]
    for each in (pod, pod_of(manifest, "unbroken-redis")):
        assert each["spec"]["securityContext"] == EVERYTHING["podSecurityContext"]


@pytest.mark.parametrize("path", ["vault/openai", "/vault/secrets/openai"])
def test_a_key_may_come_from_another_volume(path):
    mounts = [{"name": "vault", "mountPath": "/etc/unbroken/vault"}]
    config = {"routes": {"a": {"upstreams": [{"url": "http://127.0.0.1:9", "api_key_file": path}]}}}
    assert path in gateway({"mode": "sidecar", "config": config, "extraVolumeMounts": mounts})


@pytest.mark.parametrize(("values", "port"), [({}, 8741), (EVERYTHING, 80)], ids=["defaults", "a token"])
def test_the_notes_lead_to_the_status_page(values, port):
    notes = helm("install", "llm", CHART, "--namespace=agents", "--dry-run=client", values=values)
    assert f"kubectl --namespace agents port-forward service/llm-unbroken 8741:{port}\n" in notes
    assert "http://localhost:8741/_unbroken/" in notes
    assert ("asks for a password" in notes) == bool(values)


def test_the_gateways_objects_fit_together():
    manifest = gateway(EVERYTHING)
    pod = pod_of(manifest, "unbroken")
    variables = variables_of(pod["spec"]["containers"][0])
    assert variables["UNBROKEN_DRAIN"] == "1200000s"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 1_200_030
    assert "replicas" not in find(manifest, "Deployment", "unbroken")["spec"], "the autoscaler owns them"
    assert variables["UNBROKEN_JOURNAL"] == "redis://unbroken-redis:6379"
    assert "size: 128MiB" in find(manifest, "ConfigMap")["data"]["unbroken.yaml"], "half of Redis's memory"

    redis = pod_of(manifest, "unbroken-redis")
    for selector in (
        find(manifest, "Service", "unbroken")["spec"]["selector"],
        find(manifest, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
        find(manifest, "NetworkPolicy", "unbroken")["spec"]["podSelector"]["matchLabels"],
    ):
        assert selector.items() <= pod["metadata"]["labels"].items()
        assert not selector.items() <= redis["metadata"]["labels"].items()

    monitor, admin = find(manifest, "ServiceMonitor")["spec"], find(manifest, "Service", "unbroken-admin")
    assert monitor["selector"]["matchLabels"].items() <= admin["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == admin["spec"]["ports"][0]["name"]
    alerts = yaml.safe_load((ROOT / "config/prometheus/alerts.yaml").read_text())
    assert find(manifest, "PrometheusRule")["spec"] == alerts


def test_no_clients_means_nobody():
    policy = find(gateway({"networkPolicy": {"clients": []}}), "NetworkPolicy")["spec"]
    assert [rule["ports"] for rule in policy["ingress"]] == [[{"port": 9741}]]


@pytest.mark.parametrize("source", ["template", "plain"])
def test_a_sidecar_stays_on_loopback_where_its_agent_finds_it(source, tmp_path):
    pod = pod_of(sidecar(tmp_path) if source == "template" else PLAIN_SIDECAR.read_text())["spec"]
    [proxy], [agent] = pod["initContainers"], pod["containers"]
    variables = variables_of(proxy)
    assert (proxy["restartPolicy"], variables["UNBROKEN_LISTEN"]) == ("Always", "127.0.0.1:8741")
    assert variables["UNBROKEN_ADMIN_LISTEN"] == f"*:{proxy['startupProbe']['httpGet']['port']}"
    assert variables_of(agent) == {
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:8741/anthropic",
        "OPENAI_BASE_URL": "http://127.0.0.1:8741/openai/v1",
        "GOOGLE_GEMINI_BASE_URL": "http://127.0.0.1:8741/gemini",
    }


def test_the_pod_monitor_finds_the_sidecar(tmp_path):
    manifest = sidecar(tmp_path, {"monitoring": {"monitor": "PodMonitor"}})
    monitor, pod = find(manifest, "PodMonitor")["spec"], pod_of(manifest)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podTargetLabels"] == ["unbroken-sidecar"] == list(monitor["selector"]["matchLabels"])
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["spec"]["initContainers"][0]["ports"][0]["name"]
