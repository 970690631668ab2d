"""The shipped alerts and dashboard, in a real Prometheus with a real Alertmanager."""

import asyncio
import json
import re
import subprocess

import pytest
import yaml
from yarl import URL

from tests.deploy.instance import eventually
from tests.deploy.traffic import faulty_proxy, send_one_of_each
from tests.support.programs import ROOT, free_port, process, program, wait_until_up

ALERTS = ROOT / "config/prometheus/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "config/grafana/dashboard.json").read_text())
VARIABLES = {"$__rate_interval": "1m", "$__range": "1h", "$job": ".*", "$route": ".*"}


def panel_queries():
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield (
                re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"]),
                target.get("legendFormat"),
            )


def test_the_rules_pass_their_own_tests():
    cases = ALERTS.with_name("alerts.test.yaml")
    run = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for rule in RULES:
        assert f"alertname: {rule['alert']}" in cases.read_text()
        assert rule["annotations"]["runbook"]


@pytest.fixture
def monitor(stack, tmp_path):
    """Start Alertmanager, and Prometheus with the Compose example's file. Returns their URLs."""

    async def start(name, settings, *flags):
        address, file = f"127.0.0.1:{free_port()}", tmp_path / f"{name}.yaml"
        file.write_text(json.dumps(settings))
        command = [program(name), f"--config.file={file}", f"--web.listen-address={address}", *flags]
        stack.enter_context(process(*command, cwd=tmp_path))
        await asyncio.to_thread(wait_until_up, f"http://{address}/-/ready")
        return URL(f"http://{address}")

    async def monitor(proxy):
        routing = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
        alertmanager = await start(
            "prometheus-alertmanager", routing, "--storage.path=alerts", "--cluster.listen-address="
        )
        settings = yaml.safe_load((ROOT / "config/compose/prometheus.yaml").read_text())
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings["scrape_configs"][0]["static_configs"] = [{"targets": [URL(proxy.admin_url).authority]}]
        settings["alerting"] = {
            "alertmanagers": [{"static_configs": [{"targets": [alertmanager.authority]}]}]
        }
        (tmp_path / ALERTS.name).symlink_to(ALERTS)
        return await start("prometheus", settings, "--storage.tsdb.path=series"), alertmanager

    return monitor


async def test_faults_raise_an_alert_and_fill_every_panel(launch, provide, monitor, session, tmp_path):
    proxy = await faulty_proxy(launch, provide, tmp_path)
    prometheus, alertmanager = await monitor(proxy)

    async def get(url):
        async with session.get(url) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def query(expression):
        return (await get(prometheus / "api/v1/query" % {"query": expression}))["data"]["result"]

    async def alerts_during_faults():
        await send_one_of_each(proxy)
        await asyncio.sleep(0.5)
        return await get(alertmanager / "api/v2/alerts" % {"filter": 'route="main"'})

    await eventually(lambda: query("unbroken_build_info"))
    assert await query("ALERTS") == []
    [alert] = await eventually(alerts_during_faults)
    assert alert["labels"]["alertname"] == "UnbrokenUnrecoveredCuts"
    assert "route main" in alert["annotations"]["summary"]

    expressions = " ".join([*(rule["expr"] for rule in RULES), *(text for text, _ in panel_queries())])
    names = (await get(prometheus / "api/v1/label/__name__/values"))["data"]
    metrics = re.findall(r"(?<!\{)\b(?:unbroken|process)_\w+", expressions)  # after a brace, it is a label
    assert set(metrics) - set(names) == set()
    for expression, legend in panel_queries():
        series = await query(expression)
        assert series, expression
        assert set(re.findall(r"{{(\w+)}}", legend or "")) <= series[0]["metric"].keys(), expression
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert await query(f'{name}{{{label}!=""}}'), variable["name"]
