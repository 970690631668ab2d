"""A provider that seems far away, and a path to it that can die. Only for a network namespace of our own."""

import subprocess

from compat import sandbox

REMOTE = "192.0.2.1"  # reserved for documentation


def _ip(words):
    subprocess.run([sandbox._ip(), *words.split()], check=True)


def add_remote_address():
    assert sandbox._only_loopback()
    _ip(f"address add {REMOTE}/32 dev lo")
    _ip("rule add preference 100 lookup local")  # so that a rule of ours can come first
    _ip("rule delete preference 0")


def kill_path(request):
    """From now on, nothing that the server sends on this connection arrives: no data, no ACK, no reset."""
    port = request.transport.get_extra_info("peername")[1]
    _ip(f"rule add preference 10 ipproto tcp dport {port} blackhole")
