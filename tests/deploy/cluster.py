"""A real kube-apiserver with its etcd, on loopback. It validates and admits objects, and runs no pod."""

import json
import secrets
import subprocess
import time
from contextlib import contextmanager

import trustme

from tests.deploy.instance import PATIENCE
from tests.support.programs import free_port, process, program

NAMESPACE = "agents"
_TEXT = {"type": "string"}


def _object(**properties):
    return {"type": "object", "properties": properties}


def _list_of(**properties):
    return {"type": "array", "items": _object(**properties)}


_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_SELECTOR = _object(matchLabels=_TEXTS)
_ENDPOINTS = _list_of(port=_TEXT, path=_TEXT, interval=_TEXT)
_RULES = _list_of(alert=_TEXT, expr=_TEXT, labels=_TEXTS, annotations=_TEXTS, **{"for": _TEXT})
# The Prometheus Operator's kinds, cut down to the fields that the chart may use.
MONITORING_KINDS = {
    "PodMonitor": _object(
        selector=_SELECTOR, podMetricsEndpoints=_ENDPOINTS, podTargetLabels={"type": "array", "items": _TEXT}
    ),
    "ServiceMonitor": _object(selector=_SELECTOR, endpoints=_ENDPOINTS),
    "PrometheusRule": _object(groups=_list_of(name=_TEXT, rules=_RULES)),
}


class Cluster:
    def __init__(self, *flags):
        self._flags = flags

    def kubectl(self, *words, manifest=None):
        command = [program("kubectl"), *self._flags, *words]
        return subprocess.run(command, input=manifest, capture_output=True, text=True)

    def complaints(self, manifest):
        """Errors and warnings from a server-side dry run; empty if it passes."""
        flags = ("--dry-run=server", "--warnings-as-errors", "--validate=strict", f"--namespace={NAMESPACE}")
        run = self.kubectl("apply", *flags, "--filename=-", manifest=manifest)
        return run.stderr or (f"exit code {run.returncode}" if run.returncode else "")

    def insist(self, *words, manifest=None):
        deadline = time.monotonic() + PATIENCE
        while (run := self.kubectl(*words, manifest=manifest)).returncode:
            assert time.monotonic() < deadline, run.stderr
            time.sleep(0.5)


@contextmanager
def restricted_cluster(folder):
    authority, token = trustme.CA(), secrets.token_hex()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    (folder / "kubeconfig").touch()  # so that the user's own is never read

    storage, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = {
        "data-dir": "etcd",
        "listen-client-urls": storage,
        "advertise-client-urls": storage,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    apiserver = {
        "etcd-servers": storage,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",  # the default one refuses a loopback address
        "tls-cert-file": "cert.pem",
        "tls-private-key-file": "key.pem",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "tests",
        "service-account-key-file": "key.pem",
        "service-account-signing-key-file": "key.pem",
    }
    client = {
        "kubeconfig": folder / "kubeconfig",
        "cache-dir": folder / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": folder / "ca.pem",
        "token": token,
    }
    with (
        process(program("etcd"), *_flags(etcd), cwd=folder),
        process(program("kube-apiserver"), *_flags(apiserver), cwd=folder),
    ):
        cluster = Cluster(*_flags(client))
        cluster.insist("get", "--raw=/readyz")
        items = [_namespace(), *(_definition(*kind) for kind in MONITORING_KINDS.items())]
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        cluster.insist("apply", "--filename=-", manifest=manifest)
        cluster.insist("get", ",".join(MONITORING_KINDS))
        yield cluster


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def _namespace():
    # `enforce` judges only pods; `warn` judges a Deployment's template too.
    levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": levels}}


def _definition(kind, spec):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": _object(spec=spec)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
