"""Sets up the turn for a request that has been understood."""

import random
from functools import partial

from msgspec.structs import replace

from unbroken.config import Limits
from unbroken.dialects import EDITION, StreamSpec
from unbroken.dialects.answers import Answers
from unbroken.dialects.base import Dialect
from unbroken.dialects.markers import NOBODY
from unbroken.journal.capture import Tape
from unbroken.recovery.memory import Pool
from unbroken.recovery.plan import Candidate
from unbroken.recovery.policy import Seal
from unbroken.recovery.setting import Setting
from unbroken.server.routing import explain_404
from unbroken.upstreams.health import RouteHealth
from unbroken.upstreams.outbound import Call


def setting_for(call: Call, health: RouteHealth, limits: Limits, held: Pool, tape: Tape | None) -> Setting:
    route, dialect = call.route, call.dialect
    spec = partial(_spec_for, call, dialect, limits) if dialect and not call.creates else None
    explain = partial(explain_404, route.upstreams[0].base_path + call.path)
    usable = call.usable_upstreams()
    return Setting(
        policy=call.policy,
        limits=limits,
        candidates=[
            Candidate(
                u.name,
                call.mark(i),
                u.timeouts,
                call.continues_at(i),
                fallback=i > 0,
                usable=i in usable,
                pooled=route.pooled(i),
                resting=health.resting(i),
            )
            for i, u in enumerate(route.upstreams)
        ],
        streaming=call.facts.streaming,
        side_effects=call.facts.side_effects,
        drop_thinking=partial(_drop_thinking, call),
        api=Answers(dialect, spec, explain, tape.stream if tape else StreamSpec.build),
        health=health,
        held=held,
        random=random.random,
    )


def _spec_for(call: Call, dialect: Dialect, limits: Limits) -> StreamSpec:
    """It reads the whole conversation again, so it is left until the request has gone."""
    facts, document = call.facts, call.document
    facts = replace(facts, answer_due=dialect.is_answer_due(document)) if document else facts
    hold, seal = call.rung.hold if call.rung else call.policy.hold, call.policy.seal or Seal.BLOCK
    return StreamSpec(dialect.name, facts, hold, seal, limits.event_size, call.rung, EDITION)


def _drop_thinking(call: Call) -> bool:
    if call.dialect is None or call.document is None:
        return False
    document = call.document.copy()
    call.dialect.scrub(document, NOBODY)
    if document.edited:
        call.document = document
    return document.edited
