"""Sets up the turn for a request that has been understood."""

import random
from collections.abc import Callable
from functools import partial

from unbroken.config import Limits
from unbroken.dialects import StreamSpec
from unbroken.dialects.answers import Answers
from unbroken.journal.capture import Tape
from unbroken.recovery.context import Candidate, Effects, TurnContext
from unbroken.recovery.events import THINKING
from unbroken.recovery.memory import Pool
from unbroken.server.repairs import TurnRepairs
from unbroken.server.routing import explain_404
from unbroken.server.signatures import deadline_of
from unbroken.upstreams.health import RouteHealth
from unbroken.upstreams.outbound import Call
from unbroken.upstreams.places import is_private


def context_for(
    call: Call,
    health: RouteHealth,
    limits: Limits,
    held: Pool,
    kept: Pool,
    tape: Tape | None,
    hides_breaks: Callable[[], bool],
    repairs: TurnRepairs,
) -> TurnContext:
    policy, spec = call.policy, None
    if call.dialect and not call.creates:
        hold, seal = call.rung.hold if call.rung else policy.hold, policy.seal or call.profile.seal
        hold |= THINKING * call.frozen  # a sealed fragment would come back in a request that we cannot edit
        events = call.profile.takes_empty_events, call.profile.counts_only_events
        spec = StreamSpec(call.dialect.name, call.facts, hold, seal, limits.event_size, call.rung, *events)
    is_answer_due = partial(_is_answer_due, call) if call.document else None
    explain = partial(explain_404, call.route.upstreams[0].base_path + call.path)
    effects = Effects.DECLARED if call.dialect else Effects.UNKNOWN
    return TurnContext(
        policy=policy,
        limits=limits,
        profile=call.profile,
        candidates=_candidates(call, health),
        streaming=call.facts.streaming,
        effects=effects if call.facts.side_effects else Effects.NONE,
        deadline=deadline_of(call),
        frozen=call.frozen,
        over_socket=call.over_socket,
        repeatable=call.repeatable,
        repair=repairs.repair,
        slow_repair=repairs.slow_plan,
        hides_breaks=hides_breaks,
        api=Answers(call.dialect, spec, is_answer_due, explain, tape.stream if tape else StreamSpec.build),
        health=health,
        repeats=health.repeats,
        held=held,
        kept=kept,
        random=random.random,
    )


def _candidates(call: Call, health: RouteHealth) -> list[Candidate]:
    usable = call.usable_upstreams()
    return [
        Candidate(
            upstream.name,
            call.mark(index),
            upstream.timeouts.within(min(call.profile.silence_limit, call.profile.stall_limit)),
            call.continues_at(index),
            hides_calls=call.hides_calls_at(index),
            fallback=index > 0,
            usable=index in usable,
            pooled=call.route.pooled(index),
            resting=health.resting(index),
            lone_local=len(usable) == 1 and is_private(upstream.url.host or ""),
        )
        for index, upstream in enumerate(call.route.upstreams)
    ]


def _is_answer_due(call: Call, or_result: bool) -> bool:
    """It reads the whole conversation again, so it is asked only when no answer has come."""
    return bool(call.dialect and call.document and call.dialect.is_answer_due(call.document, or_result))
