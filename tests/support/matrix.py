"""Runs cells of the compatibility matrix, in the network namespace that it makes for itself."""

import subprocess
import sys

from compat import sandbox
from tests.support.programs import ROOT, lacking


def need_agents():
    try:
        sandbox.check()
    except sandbox.SandboxError as error:
        lacking(f"real agents ({error})")


def cells(clients, fault, *columns):
    """What became of each, as `pass cuts=1 recovered=1`. The command fails if one breaks a rule."""
    need_agents()
    clients = clients.split()
    flags = [*(f"--client={name}" for name in clients), *(f"--column={column}" for column in columns)]
    command = [sys.executable, "-m", "compat", f"--fault={fault}", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = {(row[0], row[2]): " ".join(row[4:]) for row in map(str.split, done.stdout.splitlines())}
    return [rows[client, column] for client in clients for column in columns]
