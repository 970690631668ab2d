"""Two instances behind a real nginx are replaced in turn, the way Kubernetes replaces pods."""

import asyncio
from collections import Counter
from functools import partial
from signal import SIGHUP, SIGTERM

from yarl import URL

from tests.deploy.instance import PATIENCE, ask, eventually
from tests.support.programs import free_port, process, program
from tests.support.rig import ANSWER, MAIN_APIS

STREAMS = 200
CUT_EVERY = 9  # shares no factor with the number of APIs, so each of them is cut
NGINX = """
daemon off;
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    upstream unbroken {{ {servers} }}
    server {{
        listen {address};
        location = /servers {{ return 200 "{servers}"; }}
        location / {{
            proxy_pass http://unbroken;
            proxy_http_version 1.1;
            proxy_buffering off;
            proxy_read_timeout 20m;
            client_max_body_size 64m;
        }}
    }}
}}
"""


class Balancer:
    def __init__(self, folder, stack, session):
        self.url = f"http://127.0.0.1:{free_port()}"
        self._command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        self._file = folder / "nginx.conf"
        self._stack = stack
        self._session = session
        self._nginx = None

    async def route_to(self, instances):
        servers = " ".join(f"server {URL(instance.url).authority};" for instance in instances)
        self._file.write_text(NGINX.format(servers=servers, address=URL(self.url).authority))
        if self._nginx:
            self._nginx.send_signal(SIGHUP)
        else:
            self._nginx = self._stack.enter_context(process(*self._command))
            self._stack.callback(self._stop)
        await eventually(partial(self._routes_to, servers))

    async def _routes_to(self, servers):
        try:
            async with self._session.get(f"{self.url}/servers") as response:
                return await response.text() == servers
        except OSError:
            return False

    def _stop(self):
        self._nginx.terminate()  # a killed master would leave its workers behind
        self._nginx.wait(PATIENCE)


async def test_a_rolling_restart_under_200_streams_loses_none(launch, pausing, stack, session, tmp_path):
    nginx = Balancer(tmp_path, stack, session)
    start = partial(launch, "--upstream", pausing.url, "--allowed-hosts", "unbroken", "--drain-accept", "1s")
    through_nginx = partial(ask, session, nginx.url)
    instances = await asyncio.gather(*(start() for _ in range(4)))
    old, new = instances[:2], instances[2:]
    serving = list(old)
    await nginx.route_to(serving)
    long_ones, short_ones, rolled = [], [], asyncio.Event()

    async def keep_asking():
        while not rolled.is_set():
            short_ones.append(await through_nginx())
            await asyncio.sleep(0.02)

    asking = asyncio.create_task(keep_asking())
    for leaving, replacement in zip(old, new, strict=True):
        streams = [
            pausing.begin(through_nginx, MAIN_APIS[n % len(MAIN_APIS)], "finish" if n % CUT_EVERY else "cut")
            for n in range(STREAMS)
        ]
        await pausing.has_paused(STREAMS)
        serving.append(replacement)
        leaving.process.send_signal(SIGTERM)
        await leaving.unready()
        serving.remove(leaving)
        await nginx.route_to(serving)
        await leaving.stops_listening()
        assert await leaving.metric("unbroken_active_streams") > STREAMS / 4

        pausing.resume()
        long_ones += await asyncio.gather(*streams)
        assert await leaving.exit_code() == 0
        assert any(line.get("outcome") == "recovered" for line in leaving.log_lines)
    rolled.set()
    await asking

    assert Counter(result.says(ANSWER) for result in long_ones) == {True: 2 * STREAMS}
    assert Counter(result.says(ANSWER) for result in short_ones) == {True: len(short_ones)}
    assert sum(bool(result.heard.fragments) for result in long_ones) == 2 * len(range(0, STREAMS, CUT_EVERY))
