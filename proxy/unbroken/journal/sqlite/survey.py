"""The whole journal at a glance. Nearly all requests are uneventful, and its index can count those."""

from collections.abc import Callable
from sqlite3 import Connection

from unbroken.journal.sqlite.file import transaction
from unbroken.journal.sqlite.writers import Writers
from unbroken.journal.store import decode_record
from unbroken.telemetry.record import Outcome, Record

Count = tuple[str, str, str, int]
"""A route, a model, an outcome, and how many requests."""

_RECENT = "turns INDEXED BY turns_filtered WHERE time >= ?"
_UNEVENTFUL = (
    f"outcome IS '{Outcome.OK}' AND causes IS NULL AND NOT instr(trim(coalesce(upstreams, '')), ' ')"
)


def survey(
    db: Connection, writers: Writers, since: float | None, note: Callable[[Record], None]
) -> list[Count]:
    """Counts the requests that one attempt answered, and gives `note` the record of every other."""
    living, start = writers.living(), (since or 0.0,)
    others = f"SELECT position FROM {_RECENT} AND NOT ({_UNEVENTFUL})"
    with transaction(db, "DEFERRED"):
        for data, writer in db.execute(
            f"SELECT record, writer FROM turns WHERE position IN ({others})", start
        ):
            if record := decode_record(data, writer in living):
                note(record)
        counted = (
            f"SELECT route, model, '{Outcome.OK}', count(*) FROM {_RECENT} AND {_UNEVENTFUL} GROUP BY 1, 2"
        )
        return db.execute(counted, start).fetchall()
