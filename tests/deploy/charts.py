"""Renders the charts, and reads what comes out."""

import json
import shutil
import subprocess

import yaml

from tests.deploy.cluster import NAMESPACE
from tests.support.programs import ROOT, program

CHART = ROOT / "helm" / "unbroken"
PLAIN_SIDECAR = ROOT / "helm" / "sidecar.yaml"
KEYED = {
    "keys": {"openai": {"name": "provider-keys", "key": "openai"}},
    "config": {
        "routes": {"openai": {"upstreams": [{"url": "http://127.0.0.1:9", "api_key_file": "keys/openai"}]}}
    },
}
# Every option, with text that YAML or Helm could take for something else.
EVERYTHING = {
    "image": {"repository": "registry.example.com/unbroken", "tag": "1.10"},
    "config": {
        **KEYED["config"],
        "defaults": {"hold": [], "timeouts": {"idle": "off"}, "breaker": False},
        "limits": {"hold_size": 64 << 20},
        "allowed_hosts": ["llm.example.com"],
    },
    "keys": KEYED["keys"],
    "accessToken": {"name": "123", "key": "true"},
    "redis": {"enabled": True},
    "drainSeconds": 1_200_000,
    "env": [{"name": "NOTE", "value": "a: b\n{{ .Release.Name }} # c"}],
    "envFrom": [{"secretRef": {"name": "123"}, "prefix": "NO"}],
    "extraVolumes": [{"name": "ca", "secret": {"secretName": "true", "defaultMode": 0o440}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca", "readOnly": True}],
    "podSecurityContext": {"fsGroup": 1000680000, "supplementalGroups": [2000]},
    "monitoring": {"monitor": "ServiceMonitor", "rules": True, "labels": {"release": "007"}},
    "autoscaling": {"enabled": True, "cpu": 1},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"internal": "true"}},
    "networkPolicy": {"egress": [{"ports": [{"port": 443}, {"port": 53, "protocol": "UDP"}]}]},
    "nodeSelector": {"spot": "no"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "priorityClassName": "1e3",
    "serviceAccountName": "null",
    "imagePullSecrets": [{"name": "registry"}],
    "podLabels": {"team": "0x10", "app.kubernetes.io/name": "other"},
    "podAnnotations": {"note": "---\nkind: Secret"},
}


class HelmError(Exception):
    pass


def helm(*words, values=None):
    command = [program("helm"), *words, "--values=-"]
    run = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)
    if run.returncode:
        raise HelmError(run.stdout + run.stderr)
    return run.stdout


def gateway(values=None, release="unbroken"):
    return helm("template", release, CHART, f"--namespace={NAMESPACE}", values=values)


def sidecar(folder, values=None):
    """helm/example, with the chart as its dependency and `values` for that."""
    example = shutil.copytree(
        ROOT / "helm/example", folder / "example", ignore=shutil.ignore_patterns("charts")
    )
    shutil.copytree(CHART, example / "charts" / "unbroken")
    return helm("template", "agent", example, f"--namespace={NAMESPACE}", values={"unbroken": values or {}})


def find(manifest, kind, name=None):
    objects = [item for item in yaml.safe_load_all(manifest) if item and item["kind"] == kind]
    [found] = [item for item in objects if name in (None, item["metadata"]["name"])]
    return found


def pod_of(manifest, name=None):
    return find(manifest, "Deployment", name)["spec"]["template"]


def variables_of(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}
