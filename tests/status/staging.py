"""Puts a running proxy into states that would take long, or another machine, to reach."""

import time

from msgspec.structs import replace

from unbroken.config import Address
from unbroken.telemetry.record import Outcome, Record, new_request_id


def note(rig, outcome=Outcome.OK, **fields):
    """A turn that has just ended, as if it had been served."""
    record = Record(new_request_id(), time.time(), "POST", **{"route": "test", "outcome": outcome} | fields)
    rig.proxy.services.tell(lambda observer: observer.finished(record))
    return record


def off_loopback(rig, **changes):
    """The socket stays where it is."""
    rig.proxy.configure(replace(rig.proxy.config, listen=Address(""), **changes))
