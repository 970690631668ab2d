"""Works out what a run's proxy serves, and how its command is started."""

import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from yarl import URL

from unbroken import agents, folders
from unbroken.agents import Launch, Session
from unbroken.config import Address, Config, Overrides, Route, hosts, load, values
from unbroken.config.loader import adds_a_key
from unbroken.config.model import ROOT
from unbroken.launch import proxying
from unbroken.launch.authority import issue
from unbroken.launch.base_urls import VARIABLES, BaseUrls, base_urls_in, claim
from unbroken.launch.bystanders import sparing
from unbroken.launch.outside import Note
from unbroken.launch.plan import Plan
from unbroken.launch.scouting import obstacles_at, tell
from unbroken.launch.trust import trusting
from unbroken.launch.waits import NOTICE

_VENDORS = {URL(url).host for _, url in VARIABLES.values()} | {"chatgpt.com"}
_BACKLOG = 4096


class Options(msgspec.Struct, frozen=True, kw_only=True):
    config: Path | None = None
    hosts: frozenset[str] = frozenset()
    intercept: bool = True
    flags: dict[str, Any] = {}
    """Those that go over the file."""
    shim: bool = False
    usual_config: Path | None = None
    """`setup`'s file, which serves if none was named."""

    @property
    def digest(self) -> str:
        """Empty if the user chose nothing."""
        own = {
            "config": self.config and self.config.resolve(),
            "hosts": sorted(self.hosts),
            "plain": not self.intercept,
        }
        return digest_of({name: value for name, value in own.items() if value} | self.flags)


def digest_of(settings: Mapping[str, object]) -> str:
    return sha256(repr(sorted(settings.items())).encode()).hexdigest()[:16] if settings else ""


def new_folder() -> Path:
    """Anyone can read the certificates in it, since a tool may run as another user. Nobody can list it."""
    folder = Path(tempfile.mkdtemp(prefix="unbroken-run-", dir=folders.temporary())).absolute()
    folder.chmod(0o711)
    return folder


def prepare(
    command: Sequence[str], session: Session, options: Options, folder: Path
) -> tuple[Plan, list[socket.socket], Launch]:
    """Raises `UserError` or `OSError`."""
    began = time.time()
    # The route at the root is never served: it is the pattern for hosts that the file has no route for.
    config = load(
        options.config or options.usual_config,
        Overrides(listen=Address(port=0), upstream=URL("http://pattern.invalid"), **options.flags),
    )
    configured = dict(config.routes)
    pattern = configured.pop(ROOT)
    listeners = [
        socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) for _ in range(1 + options.intercept)
    ]
    addresses = [Address(*listener.getsockname()) for listener in listeners]
    login = f"unbroken:{secrets.token_hex(16)}"

    users = {**os.environ, **session.network}
    upstreams = (str(each.url) for route in configured.values() for each in route.upstreams)
    urls = *upstreams, *session.base_urls.values(), *map(os.environ.__getitem__, _unwrappable())
    named = {*options.hosts, *config.hosts, *_secure_hosts(urls)}
    intercepted = hosts.built_in().union(named) if options.intercept else ()
    origins = _origins_to_wrap(session, intercepted, configured)
    obstacles = obstacles_at(origins, users, config.ca_file, options.intercept and bool(session.agent))
    own_hosts, protected, certificates = None, frozenset[str](), None
    if options.intercept:
        own_hosts = sorted(named | _secure_hosts(obstacles))
        protected = hosts.built_in().union(own_hosts)
        certificates = issue(protected)
        variables = proxying.through(f"http://{login}@{addresses[1]}", protected, users)
        variables |= trusting(certificates.authority, folder, users) | sparing(folder, users)
    else:
        variables = proxying.around(users)

    base_urls = BaseUrls(addresses[0].url, configured)
    waits = [wait for route in config.routes.values() if (wait := route.policy.retry.wait) is not None]
    note = Note(
        folder=str(folder),
        url=addresses[0].url,
        options=options.digest,
        network=digest_of(session.network),
        hosts=own_hosts,
        variables=variables,
        wait=max(waits, default=None),
        obstacles=obstacles,
        ca_file=config.ca_file and os.path.abspath(config.ca_file),
    )
    launch = point(command, session, note, protected, base_urls.add)
    plan = Plan(
        config=_serving(config, addresses[0], base_urls.routes(pattern)),
        configured=configured,
        pattern=pattern,
        program=Path(command[0]).name,
        session=session,
        hosts=protected,
        certificates=certificates,
        login=login,
        folder=folder,
        signs=[str(folder), f"{addresses[0]}/", f"@{addresses[-1]}"],
        began=began,
        quiet=options.shim,
    )
    return plan, listeners, launch


def session_of(command: Sequence[str]) -> Session:
    """Raises `UserError`."""
    session = agents.read_session(command, os.environ)
    if not session.agent:
        return session
    from unbroken.setup.earlier import without_old_edits

    return without_old_edits(session, os.environ)


def point(
    command: Sequence[str],
    session: Session,
    note: Note,
    protected: Collection[str],
    add: Callable[[str, str], str],
) -> Launch:
    """`add` gives the stand-in for a base URL, or raises `ValueError`."""

    def wrap(name: str, base_url: str) -> str | None:
        with suppress(ValueError):  # what we cannot stand in front of stays as it is
            url = values.url(base_url)
            if not (_stays(url, session, protected) or str(url.origin()) in note.obstacles):
                return add(name, base_url)
        return None

    environment = {
        **os.environ,
        **(proxying.for_an_agent(note.variables) if session.agent else note.variables),
    }
    for variable, name in base_urls_in(os.environ):
        environment[variable] = wrap(name, os.environ[variable]) or os.environ[variable]
    for variable, why in _unwrappable().items():
        if not any(hosts.covers(protected, host) for host in _secure_hosts([os.environ[variable]])):
            print(f"unbroken: {variable} is not protected: it {why}", file=sys.stderr)
    for origin, obstacle in note.obstacles.items():
        if note.hosts is None:  # otherwise the proxy says so, once the host is asked
            tell(origin, obstacle)
    private = Path(tempfile.mkdtemp(dir=note.folder))
    launch = agents.start(
        session, command, own=os.environ, environment=environment, wrap=wrap, folder=private, wait=note.wait
    )
    if session.agent:
        agents.AGENTS[session.agent].show_notices(launch, session, Path(note.folder, NOTICE))
    launch.environment = note.added_to(launch.environment)
    return launch


def _stays(url: URL, session: Session, protected: Collection[str]) -> bool:
    """An agent does less when it is sent elsewhere, such as not fetching its organisation's policy."""
    intercepted = hosts.covers(protected, url.raw_host or "")
    return bool(session.agent) and url.scheme == "https" and (intercepted or url.host in _VENDORS)


def _origins_to_wrap(session: Session, protected: Collection[str], routes: Mapping[str, Route]) -> set[URL]:
    """Those with TLS. Where the file has a route for one, the user has said how to reach it."""
    found = set()
    for base_url in (
        *(os.environ[name] for name, _ in base_urls_in(os.environ)),
        *session.base_urls.values(),
    ):
        with suppress(ValueError):
            url = values.url(base_url)
            if url.scheme == "https" and not (_stays(url, session, protected) or claim(routes, url)):
                found.add(url.origin())
    return found


def _unwrappable() -> dict[str, ValueError]:
    """The exported base URLs that can have no stand-in, such as one with a password, and why."""
    found = {}
    for variable, _ in base_urls_in(os.environ):
        try:
            values.url(os.environ[variable])
        except ValueError as error:
            found[variable] = error
    return found


def _secure_hosts(urls: Iterable[str]) -> set[str]:
    found = set()
    for url in urls:
        with suppress(ValueError):
            if url.lower().startswith("https://"):
                found.add(values.model_host(url))
    return found


def _serving(config: Config, address: Address, routes: dict[str, Route]) -> Config:
    # The command knows no token, unless that is the key which it was given for the file's routes.
    if not any(map(adds_a_key, routes.values())):
        config = replace(config, access_token=None, access_tokens={})
    return replace(config, routes=routes, listen=address, admin_listen=None)
