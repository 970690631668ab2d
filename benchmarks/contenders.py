"""The proxies that are compared, each as a fresh process with an empty environment and its telemetry off."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import CACHE, ROOT, free_port
from unbroken.faults.scripts import APIS

MAIN_APIS = ("chat", "anthropic", "responses", "gemini")
PEERS = CACHE / "peers" / "bin"
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "DO_NOT_TRACK": "1"}


class Contender:
    apis = MAIN_APIS
    keeps_up = True

    def available(self):
        return Path(self.program).exists()

    def command(self, folder, port, upstream):
        raise NotImplementedError

    def address(self, api):
        """The path and the model to ask for."""
        return APIS[api].path, "scripted"

    def find_port(self, port):
        return port

    @contextmanager
    def started(self, upstream, ca_file=None):
        with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
            port, self.log, self.ca_file = free_port(), Path(log.name), ca_file
            command, variables = self.command(Path(folder), port, upstream)
            began = time.perf_counter()
            environment = ENVIRONMENT | {"HOME": folder} | variables
            if ca_file:
                environment["SSL_CERT_FILE"] = ca_file
            with subprocess.Popen(
                command, env=environment, cwd=folder, stdout=log, stderr=log, process_group=0
            ) as self.child:
                try:
                    self.port = self._await_listening(port)
                    self.start_time = time.perf_counter() - began
                    yield self
                finally:
                    os.killpg(self.child.pid, signal.SIGKILL)

    def _await_listening(self, port):
        deadline = time.monotonic() + 120
        while self.child.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if (found := self.find_port(port)) and probe.connect_ex(("127.0.0.1", found)) == 0:
                    return found
            time.sleep(0.005)
        raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()[-2000:]}")

    def _processes(self):
        folders = [Path(f"/proc/{self.child.pid}")]
        for folder in folders:
            folders += [
                Path(f"/proc/{pid}")
                for file in folder.glob("task/*/children")
                for pid in file.read_text().split()
            ]
        return folders

    def cpu_seconds(self):
        """From each process's own clock, as clock_getcpuclockid names it, so that ended threads count."""
        return sum(time.clock_gettime(~int(folder.name) << 3 | 2) for folder in self._processes())

    def megabytes(self):
        pages = sum(int((folder / "statm").read_text().split()[1]) for folder in self._processes())
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    def open_files(self):
        return [os.readlink(link) for folder in self._processes() for link in (folder / "fd").iterdir()]


class Unbroken(Contender):
    program = ROOT / ".venv" / "bin" / "unbroken"  # as `make run` installs it, with no extras

    def __init__(self, name="unbroken", flags=()):
        self.name, self._flags = name, flags

    def command(self, folder, port, upstream):
        return [self.program, "serve", "--listen", str(port), "--upstream", upstream, *self._flags], {}


class Nginx(Contender):
    """As it comes, it would pass a request of over 16 KB through a temporary file."""

    name = "nginx"
    program = shutil.which("nginx") or "/usr/sbin/nginx"

    def command(self, folder, port, upstream):
        scheme, address = upstream.split("://")
        server = f"server {address} max_fails=0;"  # named twice, for one retry
        trust = (
            f"proxy_ssl_trusted_certificate {self.ca_file}; proxy_ssl_verify on; proxy_ssl_name localhost;"
        )
        tls = f"proxy_ssl_protocols TLSv1.3; {trust}" if scheme == "https" else ""
        temporary = "".join(
            f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; user root; pid {folder}/pid; error_log stderr;
            events {{ worker_connections 16000; }}
            http {{
                access_log off; {temporary}
                client_max_body_size 64m; client_body_buffer_size 16m;
                upstream provider {{ {server} {server} keepalive 256; }}
                server {{
                    listen 127.0.0.1:{port} backlog=4096;
                    location / {{
                        proxy_pass {scheme}://provider; {tls}
                        proxy_http_version 1.1; proxy_set_header Connection "";
                        proxy_buffering off; proxy_next_upstream error timeout http_503 non_idempotent;
                    }}
                }}
            }}""")
        return [self.program, "-e", "stderr", "-c", folder / "nginx.conf"], {}


class BareRelay(Contender):
    name = "bare aiohttp"
    apis = ("chat",)
    program = ROOT / ".venv" / "bin" / "python"

    def command(self, folder, port, upstream):
        return [self.program, Path(__file__).with_name("bare_relay.py"), str(port), upstream], {}


class LiteLLM(Contender):
    name = "LiteLLM"
    program = PEERS / "litellm"
    keeps_up = False  # with the total rate, so its backlog grows without end

    def command(self, folder, port, upstream):
        backends = {
            "chat": ("openai", "/v1"),
            "responses": ("openai", "/v1"),
            "anthropic": ("anthropic", ""),
            "gemini": ("gemini", "/v1beta"),
        }
        models = [
            {
                "model_name": api,
                "litellm_params": {
                    "model": f"{kind}/scripted",
                    "api_base": upstream + path,
                    "api_key": "fake",
                },
            }
            for api, (kind, path) in backends.items()
        ]
        settings = {
            "model_list": models,
            "router_settings": {"num_retries": 2, "disable_cooldowns": True},
            "litellm_settings": {"telemetry": False},
            "general_settings": {"master_key": "sk-fake"},
        }
        (folder / "litellm.yaml").write_text(json.dumps(settings))
        variables = {
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOG": "ERROR",
            "LITELLM_TELEMETRY": "False",
        }
        return [
            self.program,
            "--config",
            "litellm.yaml",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ], variables

    def address(self, api):
        return APIS[api].path.replace("scripted", api), api


class TensorZero(Contender):
    """The Rust gateway that its Python wheel embeds. Of these APIs it serves only Chat Completions."""

    name = "TensorZero"
    program = PEERS / "python"
    apis = ("chat",)
    _SERVE = (
        "import signal; from tensorzero.tensorzero import _start_http_gateway as start;"
        "gateway = start(config_file='gateway.toml', clickhouse_url=None, postgres_url=None, valkey_url=None,"
        " async_setup=False); print('URL', gateway.base_url, flush=True); signal.pause()"
    )

    def command(self, folder, port, upstream):
        where = f'api_base = "{upstream}/v1/", api_key_location = "none"'
        provider = f'{{ type = "openai", model_name = "scripted", {where} }}'
        (folder / "gateway.toml").write_text(f"""
            [gateway]
            disable_pseudonymous_usage_analytics = true
            observability.enabled = false
            [models.scripted]
            routing = ["first", "again"]
            providers.first = {provider}
            providers.again = {provider}
            """)
        return [self.program, "-c", self._SERVE], {"TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1"}

    def find_port(self, port):
        _, _, url = self.log.read_text().partition("URL http://127.0.0.1:")
        return int(url.partition("/")[0]) if "/" in url else None

    def address(self, api):
        return "/openai/v1/chat/completions", "tensorzero::model_name::scripted"
