"""One real answer, cut at `CUTS` of its first 20 tokens. `pytest -s` prints every seam, and the counts."""

import os
import re
from collections import Counter
from itertools import pairwise

import pytest
from aiohttp import web
from yarl import URL

from tests.llama.server import llama_server
from tests.support.hearing import hear
from unbroken.faults.injector import Injector

pytestmark = [pytest.mark.xdist_group("llama"), pytest.mark.timeout(400)]
QUESTION = [{"role": "user", "content": "Explain why the sky is blue."}]
TOKENS = 30
CUTS = int(os.environ.get("CUTS", "4"))


class Witness:
    """Stands before the model, and notes what it was asked for a continuation and what it wrote."""

    def __init__(self, session, url, ignores_prefill):
        self._session, self._url, self._ignores_prefill = session, url, ignores_prefill
        self.first = None
        self.prompt = self.reply = ""

    async def handle(self, request):
        asked = await request.json()
        if asked["messages"] == QUESTION:
            body = self.first = self.first or await self._generate(asked)
            self.prompt = self.reply = ""
        else:
            self.prompt = "".join(message["content"] for message in asked["messages"][2:])
            if self._ignores_prefill:
                asked |= {
                    "messages": QUESTION,
                    "continue_final_message": False,
                    "add_generation_prompt": True,
                }
            body = await self._generate(asked)
            self.reply = hear("chat", body).text
        return web.Response(body=body, content_type="text/event-stream")

    async def _generate(self, asked):
        async with self._session.post(f"{self._url}/v1/chat/completions", json=asked) as answer:
            answer.raise_for_status()
            return await answer.read()


def word_pairs(text):
    return set(pairwise(re.findall(r"\w+", text.lower())))


def is_sound(text, cut, witness, prefilled):
    """The judge. It knows the uncut answer and the upstream's side, which the joiner does not."""
    uncut, rest, written = hear("chat", witness.first).text, text[len(cut) :], witness.reply.strip()
    if prefilled:
        return bool(rest) and text == cut + witness.reply
    wrote_across_the_seam = text.rstrip().endswith(written) and len(written) > len(rest.strip()) > 0
    opening = cut.split()[:5]
    opens_once = len(opening) == 1 or " ".join(opening) not in rest
    glues_words = rest[:1].isalpha() and not uncut[len(cut)].isalpha()
    quotes_the_prompt = len(word_pairs(rest) & word_pairs(witness.prompt) - word_pairs(cut)) > 1
    return (
        text.startswith(cut)
        and wrote_across_the_seam
        and opens_once
        and not (glues_words or quotes_the_prompt)
    )


@pytest.fixture(scope="module")
def model():
    with llama_server(reasoning=False, exact=False) as url:
        yield url


@pytest.mark.parametrize(("how", "ignored"), [("prefill", False), ("prefill", True), ("prompt", False)])
async def test_no_cut_is_wrongly_joined(start, aiohttp_raw_server, model, how, ignored):
    counts, prefilled = Counter(), how == "prefill" and not ignored
    async with Injector.session() as session:
        witness = Witness(session, model, ignored)
        url = URL(str((await aiohttp_raw_server(witness.handle)).make_url("")))
        injector = Injector(session, url, "text", "close", most=0)
        rig = await start(injector.handle, upstreams=[{"continue": how}])
        for injector.after in range(20 // CUTS, 21, 20 // CUTS):
            injector.most += 1
            result = await rig.ask(messages=QUESTION, max_tokens=TOKENS, temperature=0.8, seed=injector.after)
            assert injector.cuts == injector.most
            choices = [choice for e in hear("chat", witness.first).events for choice in e.get("choices", ())]
            tokens = [token for choice in choices if (token := choice["delta"].get("content"))]
            cut, text = "".join(tokens[: injector.after]), result.heard.text
            if result.loud and text == cut:
                verdict = "refused"
            elif result.heard.complete and is_sound(text, cut, witness, prefilled):
                verdict = "continued"
            else:
                verdict = "wrongly joined"
            counts[verdict] += 1
            if witness.reply:
                counts["wrong if appended"] += not is_sound(cut + witness.reply, cut, witness, prefilled)
            print(f"{verdict}: {cut!r} + {witness.reply!r}")
    print(f"{how}{', ignored' * ignored}: {dict(counts)}")
    assert counts["wrongly joined"] == 0
    assert counts["continued" if prefilled else "wrong if appended"] >= CUTS // 2


@pytest.mark.parametrize("api", ["anthropic", "responses"])
async def test_the_server_accepts_a_prompt_in_its_other_apis(start, model, api):
    async with Injector.session() as session:
        injector = Injector(session, URL(model), "text", "close", most=1, after=5)
        rig = await start(injector.handle, upstreams=[{"continue": "prompt"}])
        fields = {"messages": QUESTION, "max_tokens": 12}
        if api == "responses":
            fields = {"input": QUESTION[0]["content"], "max_output_tokens": 16, "store": False}
        result = await rig.ask(api, temperature=0, **fields)
    record = await rig.record()
    attempt = record.attempts[1]
    assert (attempt.continuation, attempt.status) == (True, 200)
    assert record.outcome == "recovered" or (result.aborted and attempt.code.startswith("Continuation"))
