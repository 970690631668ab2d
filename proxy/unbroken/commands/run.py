import os
import pickle
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click
from msgspec.structs import replace

from unbroken import leftovers
from unbroken.agents import Session
from unbroken.commands import options
from unbroken.config import values
from unbroken.errors import UserError
from unbroken.launch import child
from unbroken.launch.joining import can_join, join
from unbroken.launch.outside import step_outside
from unbroken.launch.plan import NO_REQUEST
from unbroken.launch.preparing import Options, new_folder, prepare, session_of
from unbroken.launch.waits import Room
from unbroken.launch.witness import Witness
from unbroken.setup import shims


class NotFoundError(click.ClickException):
    exit_code = 127  # as from a shell


class CannotStartError(click.ClickException):
    exit_code = 126


def _read_hosts(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> frozenset[str]:
    read = options.read_with(options.listed(values.model_host))
    return read(context, parameter, ",".join(texts)) or frozenset()


@click.command(context_settings={"allow_interspersed_args": False})
@options.config_option
@click.option(
    "--host",
    "hosts",
    metavar="NAME",
    multiple=True,
    callback=_read_hosts,
    help="Also protect model calls to this host. It can be repeated.",
)
@click.option(
    "--no-intercept", is_flag=True, help="Decrypt nothing, and only wrap the base URLs that are set."
)
@options.wait_option
@options.hold_option
@options.seal_option
@options.ca_file_option
@options.journal_option
@options.notify_option
@click.option("--shim", is_flag=True, hidden=True)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    words: tuple[str, ...],
    config: Path | None,
    hosts: frozenset[str],
    no_intercept: bool,
    shim: bool,
    **flags: Any,
) -> None:
    """Run a command, such as an agent, behind a proxy of its own."""
    given = {name: value for name, value in flags.items() if value is not None}
    chosen = Options(config=config, hosts=hosts, intercept=not no_intercept, flags=given, shim=shim)
    child.fill_closed_streams()
    outer = step_outside()
    if behind := shims.program_behind(words[0]):  # or the shim would prepare the command a second time
        words = (behind, *words[1:])
    try:
        session = session_of(words)
        if session.out_of_reach:
            _run_unprotected(words, session.out_of_reach)
        if outer and can_join(outer, session, chosen):
            launch = join(outer, session, words)
            _become(launch.command, launch.environment)
        _run(words, session, chosen)
    except (NotFoundError, CannotStartError):
        raise
    except Exception as error:
        if shim:  # whatever the cause, its agent must start
            _run_unprotected(words, error)
        if isinstance(error, OSError):
            raise UserError(f"the proxy cannot start: {error}") from None
        raise


def _run_unprotected(words: Sequence[str], why: object) -> NoReturn:
    click.echo(f"unbroken: {Path(words[0]).name} runs unprotected: {why}", err=True)
    _become(words, os.environ)


def _run(words: Sequence[str], session: Session, chosen: Options) -> NoReturn:
    if chosen.shim or Path(words[0]).name in shims.installed():
        from unbroken.setup.service import config_path

        chosen = replace(chosen, usual_config=config_path() if os.path.exists(config_path()) else None)
    leftovers.sweep()  # those of a run that could not, as after a restart
    with ExitStack() as unless_it_starts:
        folder = new_folder()
        unless_it_starts.callback(shutil.rmtree, folder, ignore_errors=True)
        if sys.platform == "win32":
            from unbroken.intercept.in_process import run_beside

            prepared = prepare(words, session, chosen, folder)
            with _starting(words[0]):
                sys.exit(run_beside(*prepared))

        from unbroken.launch import keeper

        proxy = keeper.ProxyProcess.start(str(folder))
        unless_it_starts.callback(proxy.end)
        plan, listeners, launch = prepare(words, session, chosen, folder)
        vault = keeper.Vault.holding(pickle.dumps(plan), [listener.fileno() for listener in listeners])
        vault.equip(proxy)
        witness = Witness.start()
        unless_it_starts.callback(witness.dismiss)
        with _starting(words[0]):
            pid = child.spawn(launch.command, launch.environment)
        proxy.say(f"command {pid}")
        idle_line = "" if chosen.shim else NO_REQUEST
        run = keeper.Run(plan.program, str(folder), plan.signs, plan.began, idle_line, _room_left_by(session))
        keeper.become_keeper(run, pid, witness, proxy, vault)


def _room_left_by(session: Session) -> Room:
    if session.prints_at_the_end:
        return Room.SCREEN
    if session.status_line is not None:
        return Room.LINE
    return Room.NONE if session.animates_the_title else Room.TITLE


def _become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and the command would inherit that
        if hasattr(signal, name):
            signal.signal(signal.Signals[name], signal.SIG_DFL)
    with _starting(words[0]):
        child.as_a_shell_would(lambda command: os.execvpe(command[0], list(command), environment), words)


@contextmanager
def _starting(program: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        why = "the interpreter that it names is missing" if shutil.which(program) else "command not found"
        raise NotFoundError(f"{program}: {why}") from None
    except OSError as error:
        raise CannotStartError(f"{program}: cannot be run: {error.strerror}") from None
