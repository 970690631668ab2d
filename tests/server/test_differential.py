"""Never worse than no proxy: spoiled streams, read by each vendor's SDK directly and through the proxy.

`MUTATIONS=2000` runs more of them than CI does.
"""

import asyncio
import os
import random
import re
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.endings import FLAWS, flaws_of
from tests.support.journal import route_to
from tests.support.rig import ANSWER, CALL, TEXT_THEN_CALL, again
from tests.support.sdks import SDKS, Read
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS, Piece

MUTATIONS = int(os.environ.get("MUTATIONS", "33"))
RAISES = "raises"


class Mutations:
    """Each method spoils `events`, and returns how the connection breaks after them, if it does."""

    def __init__(self, api, reply, chance):
        self.name, self.api, self.reply, self.chance = api, APIS[api], reply, chance
        self.events = [piece.data for piece in self.api.pieces(reply)]
        # Endings are a small part of a stream, and the place where most goes wrong.
        self.place = chance.choice(
            [chance.randrange(len(self.events)), len(self.events) - chance.randint(1, 3)]
        )

    def drop(self):
        del self.events[self.place]

    def swap(self):
        self.events.insert(max(self.place - 1, 0), self.events.pop(self.place))

    def repeat(self):
        self.events.insert(self.place, self.events[self.place])

    def add(self):
        notice = {"usageNotice": {}} if self.name.startswith("bedrock") else {"type": "usage.notice"}
        notice |= {"event_type": "usage.notice"} if self.name == "interactions" else {}
        extra = self.chance.choice([self.api.ping, self.api.overload, self.api.frame(notice)])
        self.events.insert(self.place + 1, extra)

    def add_white_space(self):
        self.events.insert(self.chance.choice([0, self.place]), self.chance.choice([b" ", b"\n", b"\n\n"]))

    def end_early(self):
        del self.events[self.place :]

    def drop_the_last(self):
        self.events.pop()

    def cut(self):
        self.events[self.place :] = [self.events[self.place][: self.chance.choice([0, 9, 10_000])]]
        return self.chance.choice(["reset", "fin"])

    def change_the_ending(self):
        flaw = self.chance.choice(flaws_of(self.name))
        self.events = [piece.data for piece in self.api.pieces(FLAWS[flaw](self.reply))]

    def end_half_way_then_fail(self):
        half = replace(self.reply, text="The answer", tool=None)
        self.events = [b"".join(piece.data for piece in self.api.pieces(half)) + self.api.overload]

    def finish_before_the_answer_then_cut(self):
        pieces = self.api.pieces(FLAWS["only_thinking"](self.reply))
        self.events = [piece.data for piece in pieces if piece.part != "trailer"]
        return "reset"


KINDS = [name for name in vars(Mutations) if not name.startswith("_")]


class Case:
    def __init__(self, api, seed):
        chance = random.Random(f"{api} {seed}")
        self.reply, self.kind = chance.choice([ANSWER, CALL, TEXT_THEN_CALL]), KINDS[seed % len(KINDS)]
        mutations = Mutations(api, self.reply, chance)
        how = getattr(mutations, self.kind)()
        pieces = [Piece("text", event) for event in mutations.events if event]
        self.act = Act(pieces=pieces, fault=how and Fault(how, len(pieces)))
        self.whole = Read(self.reply.text, [self.reply.tool.arguments] if self.reply.tool else [], True)
        self.hold = chance.choice(["auto", "auto", "tools", "all"])
        self.lasting = chance.random() < 0.5  # some upstreams do the same every time
        self.story = (
            f"seed {seed}: {self.kind} at {mutations.place}, hold {self.hold}, lasting {self.lasting}"
        )
        self.requests = 0

    def next_act(self):
        """The first request is the direct one."""
        self.requests += 1
        return self.act if self.lasting or self.requests <= 2 else Act(again(self.reply))


async def outcome(read, model):
    try:
        return await read(model)
    except Exception:  # an SDK's own slips count too
        return RAISES


@pytest.mark.timeout(120 + 3 * MUTATIONS)
@pytest.mark.filterwarnings("ignore:.* is not a valid FinishReason", "ignore:Inheritance class")
@pytest.mark.parametrize("api", SDKS)
async def test_the_proxy_is_never_worse(start, api):
    cases = [Case(api, seed) for seed in range(MUTATIONS)]

    def script(received):
        return cases[int(re.search(r"case-(\d+)", received.target + received.body.decode())[1])].next_act()

    settings = {"breaker": False, "retry": {"backoff": "1ms", "budget": False}}
    worse, seen, room = [], Counter(), asyncio.Semaphore(8)

    async def compare(seed, case, directly, through_the_proxy):
        async with room:
            direct = await outcome(directly, f"case-{seed}")
            proxied = await outcome(through_the_proxy, f"case-{seed}")
        allowed = {RAISES: (RAISES, case.whole), "whole": (case.whole,)}
        kind = "whole" if direct == case.whole else RAISES if direct == RAISES else "other"
        seen[kind] += 1
        if kind in allowed and proxied not in allowed[kind]:
            worse.append(f"{case.story}: directly {kind}, through the proxy {proxied}")

    for hold in ("auto", "tools", "all"):
        rig = await start(Provider(script, keep=False), hold=hold, **settings)
        async with SDKS[api](route_to(rig)) as directly, SDKS[api](rig.url) as through_the_proxy:
            chosen = [(seed, case) for seed, case in enumerate(cases) if case.hold == hold]
            await asyncio.gather(*(compare(*pair, directly, through_the_proxy) for pair in chosen))
    assert not worse, "\n".join(sorted(worse))
    assert min(seen["whole"], seen[RAISES]) > MUTATIONS // 20, seen
