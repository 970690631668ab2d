import re
import shlex
import sys
from collections.abc import Iterable

import click

from unbroken import __version__
from unbroken.launch.outside import step_outside
from unbroken.setup import SetupError, probe
from unbroken.setup.agents import AGENTS, chosen
from unbroken.setup.files import short
from unbroken.setup.ledger import Ledger
from unbroken.setup.plan import PROXY, Plan, Step, plan_setup, plan_undo
from unbroken.setup.service import Service, config_path, find_service
from unbroken.telemetry.logs import printable

_MAY_BE_A_KEY = re.compile(r"(?<=[^/]/)(?=[^/]*\d)[^/]{20,}")  # some gateways take one in the path
_BY_HAND = "With --no-service, setup leaves starting the proxy to you."

agents_argument = click.argument(
    "names", nargs=-1, metavar="[AGENT]...", type=click.Choice(list(AGENTS), case_sensitive=False)
)


@click.command()
@agents_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--no-service", is_flag=True, help="Neither install nor remove the service.")
@click.option("--undo", is_flag=True, help="Put the agents' settings back, and remove the service.")
def command(names: tuple[str, ...], yes: bool, no_service: bool, undo: bool) -> None:
    """Keep the proxy running, and point your agents at it.

    AGENT is claude, codex, gemini or opencode. The default is all that are installed.
    """
    step_outside()
    service = None if no_service else find_service()
    if not (service or no_service or undo):
        raise SetupError(f"there is neither systemd nor launchd here. {_BY_HAND}")
    steps = (_undo if undo else _set_up)(names, service, Ledger(), yes)
    if left := [step.title for step in steps if step.error]:
        raise click.ClickException(f"not done, for the reason given above: {', '.join(left)}")


def _set_up(names: tuple[str, ...], service: Service | None, ledger: Ledger, yes: bool) -> list[Step]:
    plan = plan_setup(chosen(names), ledger)
    proxy, steps = plan.config.listen.url, list(plan.agents.values())
    if service and probe.is_taken(proxy) and not service.running():
        raise SetupError(
            f"something else listens on {plan.config.listen}; stop it, or write a line like "
            f"'listen: 8750' in {short(config_path())}"
        )
    starting = service is not None and _is_stale(service, plan)
    _show([plan.own] if plan.own.changes else [])
    if service and starting:
        click.secho("The service", bold=True)
        click.echo(f"  {short(service.paths[0])}\n    runs {sys.executable} -m unbroken serve, on {proxy}")
        if plan.variables:
            click.echo(f"    with your {', '.join(plan.variables)}")
    _show(steps)
    if not steps:
        click.echo(f"No agent was found: none of {', '.join(AGENTS)} is on PATH or has settings.")

    if _agreed(starting or any(step.changes for step in (plan.own, *steps)), yes):
        for change in plan.own.changes:
            ledger.apply(change)
        if service:
            _start(service, plan, ledger, starting)
        _apply(steps, ledger)
    if service:
        click.echo(
            f"The proxy runs on {proxy}. Restart any agent that is open; `unbroken doctor` tests them."
        )
    elif not (status := probe.status_of(proxy)) or plan.routes - status.routes:
        serve = f"unbroken serve --config {shlex.quote(str(config_path()))}"
        click.secho(f"Agents that point at {proxy} will fail until you run: {serve}", fg="yellow")
    return steps


def _is_stale(service: Service, plan: Plan) -> bool:
    status = probe.status_of(plan.config.listen.url)
    return not (service.is_current(plan.variables) and status and status.version == __version__)


def _start(service: Service, plan: Plan, ledger: Ledger, anew: bool) -> None:
    """No agent is pointed before the service answers for its route."""
    proxy, was_installed = plan.config.listen.url, service.installed
    try:
        if anew:
            service.install(plan.variables)
        if not (probe.comes_up(proxy, plan.routes) and service.running()):
            lacking = plan.routes - status.routes if (status := probe.status_of(proxy)) else ()
            what = f"has no route {', '.join(sorted(lacking))}" if lacking else f"does not answer on {proxy}"
            raise SetupError(f"the service {what}; `{service.logs}` may say why")
    except SetupError as error:
        if not was_installed:
            service.remove()
        pointed = " and ".join(agent.title for name, agent in AGENTS.items() if ledger.paths(name))
        earlier = f"It is needed by {pointed}, from an earlier setup; `unbroken setup --undo` ends that."
        raise SetupError(
            f"{error}\nNo agent's settings were changed. {earlier if pointed else _BY_HAND}"
        ) from None


def _undo(names: tuple[str, ...], service: Service | None, ledger: Ledger, yes: bool) -> list[Step]:
    pointed = [name for name in AGENTS if ledger.paths(name)]
    steps = [plan_undo(name, AGENTS[name].title, ledger) for name in pointed if name in (names or pointed)]
    is_last = len(steps) == len(pointed) and not any(step.error for step in steps) and not names
    removing = service if is_last and service and service.installed else None
    remains = not removing and (other := find_service()) and other.installed
    own = [plan_undo(PROXY, "The proxy's configuration", ledger)] * (is_last and not remains)
    own = [step for step in own if step.changes or step.error]
    _show([*steps, *own])
    if removing:
        click.secho("The service", bold=True)
        click.echo(f"  {short(removing.paths[0])}\n    is stopped and removed")

    if _agreed(bool(removing) or any(step.changes for step in (*steps, *own)), yes):
        _apply(steps, ledger)
        if not any(step.error for step in steps):  # else an agent still needs the proxy
            if removing:
                removing.remove()
            _apply(own, ledger)
            click.echo("Undone. Restart any agent that is open.")
    return [*steps, *own]


def _agreed(has_changes: bool, yes: bool) -> bool:
    if not has_changes:
        click.echo("Nothing to change.")
    return has_changes and (yes or click.confirm("Make these changes?", abort=True))


def _apply(steps: Iterable[Step], ledger: Ledger) -> None:
    for step in steps:
        try:
            for change in step.changes:
                ledger.apply(change)
        except SetupError as error:
            step.error = str(error)
            click.secho(f"{step.title}: {error}", fg="red")


def _show(steps: Iterable[Step]) -> None:
    """Values and not lines, since a line may also hold a key."""
    for step in steps:
        click.secho(step.title, bold=True)
        for change in step.changes:
            fate = " (removed)" if change.new is None else " (new)" if change.old is None else ""
            click.echo(f"  {short(change.path)}{fate}")
            for key, old, new in change.differences():
                for sign, value, colour in (("-", old, "red"), ("+", new, "green")):
                    if value is not None:
                        line = f"    {sign} {'.'.join(key)} = {_MAY_BE_A_KEY.sub('…', value)}"
                        click.secho(printable(line), fg=colour)
        for note in step.notes:
            click.secho(
                f"  {printable(_MAY_BE_A_KEY.sub('…', note) if '://' in note else note)}", fg="yellow"
            )
        if step.error:
            click.secho(f"  left alone: {step.error}", fg="red")
        elif step.routes and not step.changes:
            click.echo("  already points at the proxy")
