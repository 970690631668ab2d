"""Other programs that tests run, the proxy's own command among them."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
UNBROKEN = [sys.executable, "-m", "unbroken"]


def lacking(what):
    """Skip for a user who lacks `what`; CI must have it."""
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {what}")
    pytest.skip(f"needs {what}; .ci/run installs it")


def program(name):
    """The path of a program that .ci/run put in .cache/*/bin, or that is installed."""
    folders = [*map(str, sorted(CACHE.glob("*/bin"))), os.environ.get("PATH", ""), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or lacking(name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def process(*command, **options):
    child = subprocess.Popen([str(word) for word in command], **options)
    with child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def serve(*flags, **options):
    """`unbroken serve` on a free port. Yields the process and its URL."""
    command = [*UNBROKEN, "serve", "--listen", "127.0.0.1:0", *flags]
    with process(*command, stdout=subprocess.PIPE, text=True, **options) as child:
        yield child, re.search(r"http://[\d.:]+\d", child.stdout.readline()).group()


def wait_until_up(url, seconds=60):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + seconds
    while True:
        try:
            return opener.open(url, timeout=5).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
