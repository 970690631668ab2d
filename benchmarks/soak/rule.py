"""The manual's rule, written again: what a client is due after the attempts that the providers saw."""

from itertools import takewhile

from benchmarks.soak.cases import POOL
from tests.support.hearing import hear
from unbroken.faults.scripts import EVERY_API

ATTEMPTS, REGENERATIONS, SEALED, LEAD_IN, LEAD_IN_SECONDS = 5, 2, 1, 500, 3
RETRIED_ONCE = {"missing_call": "call", "half_call": "call", "only_thinking": "answer", "nothing": "answer"}
PREFILLED = ("chat", "anthropic", "bedrock-anthropic", "completions")
_EVENTS_THAT_OPEN_THINKING = {"anthropic": 2, "bedrock-anthropic": 2, "responses": 3, "interactions": 3}


def lacks_only_message_stop(case, act):
    if not (case.streamed and "anthropic" in case.api and act.how == "close"):
        return False
    return act.at == len(EVERY_API[case.api].pieces(act.reply)) - 1


class Ruling:
    def __init__(self, case, acts):
        self.winner = None
        """The attempt whose answer must arrive whole."""
        self.owed = True
        """Whether a further attempt is due."""
        self.breach = None
        """What was wrong with making one of the attempts."""
        self.text = None
        """Once the client keeps text: the least and the most of it that it can have."""
        self.fragments = 0
        """How many cuts fell in thinking that the client had."""
        self.dropped_text = False
        """Whether a cut fell in text that was held, or could be taken back."""
        self._case = case
        self._held = {"all": "thinking,text,tools", "none": "", "auto": "tools"}.get(case.hold, case.hold)
        self._forbidden = None
        self._set_aside = False
        """Under `auto`, thinking is held for as long as a flawed ending could still pass as it came."""
        self._attempts = self._regenerations = 0
        self._flaws, self._failed_keys = set(), set()
        for act, following in zip(acts, [*acts[1:], None], strict=False):
            if not act.hedge or act.takes_over:
                self._take(act, following if following and following.hedge else None)

    def _take(self, act, hedge):
        self.breach = self.breach or self._forbidden or self._misfit(act)
        if hedge and not self._may_start_over(act):
            self.breach = self.breach or "HEDGED AFTER THE TURN WAS COMMITTED"
        racing = (act, hedge) if hedge and not hedge.takes_over else (act,)
        self.winner = next(filter(self._is_whole, racing), None)
        self.owed = self.winner is None
        if self.winner:
            self._forbidden = "ASKED AGAIN AFTER A WHOLE ANSWER"
            return
        if hedge and not hedge.takes_over and self._produced(hedge):
            self._attempts += 1
            self._regenerations += 1
        self._attempts += not self._another_key_is_left(act)
        self._failed_keys.add(act.key)
        if act.status == 200:
            self._regenerations += self._produced(act) or bool(hedge and hedge.takes_over)
            self._cut(act)
        repeated = RETRIED_ONCE.get(act.flaw) in self._flaws
        self._flaws |= {RETRIED_ONCE.get(act.flaw)} - {None}
        if self.fragments > SEALED or self._regenerations > REGENERATIONS or repeated:
            self._forbidden = self._forbidden or "ASKED AGAIN BEYOND A BUDGET"
        # An attempt beyond this budget is no breach, since a breaker's probes are not counted.
        self.owed &= self._attempts < ATTEMPTS and not self._forbidden

    def _misfit(self, act):
        """A continuation must be asked for exactly when the client keeps text, and with that text."""
        if act.status != 200 or (self.text is None and act.said is None):
            return None
        if self.text is None or act.said is None:
            return "RE-ISSUED AFTER TEXT" if self.text else "CONTINUED WHAT WAS NOT DELIVERED"
        least, most = self.text
        return None if act.said.startswith(least) and most.startswith(act.said) else "CONTINUED ANOTHER TEXT"

    def _cut(self, act):
        case = self._case
        if not case.streamed:
            return
        parts = act.parts(case)
        finished = self._past_the_text(act)
        self.dropped_text |= "text" in parts and self._may_start_over(act)
        if act.seam == "restarting":
            self.owed = False  # a refused seam ends the turn, unless it was a fallback's
        elif "tool" in parts and "tool" not in self._held:
            self._forbidden = "ASKED AGAIN AFTER A CALL"
        elif act.seam:
            self.text = act.said, act.answer.text
            self.owed = (case.route.continues == "prefill" or not finished) and not self._has_stopped(act)
        elif not self._may_start_over(act):
            self.text = (self._text_of(act),) * 2
            prefilled = case.route.continues == "prefill" and case.api in PREFILLED
            prompted = case.route.continues == "prompt" and case.api != "completions"
            if not (prefilled or prompted):
                self._forbidden = "ASKED AGAIN AFTER TEXT"
            self.owed = (prefilled or not finished) and not self._has_stopped(act)
        elif case.retracts and "text" in parts:
            self._set_aside = False
        elif "thinking" in parts and "thinking" not in self._held:
            self.fragments += not self._set_aside
        self._set_aside |= case.hold == "auto" and act.flaw not in (None, "provider_failure")

    def _past_the_text(self, act):
        sent = list(EVERY_API[self._case.api].streamed(act.reply))[: act.at]
        if any(event.get("type") == "response.output_text.done" for _, event in sent):
            return True
        after = takewhile("text".__ne__, (part for part, _ in reversed(sent)))
        return bool(set(after) & {"closing", "tool", "terminal"})

    def _has_stopped(self, act):
        """No text can follow a stop reason. A flawed one is kept back, unless it is an event of its own."""
        if act.flaw:
            return act.flaw != "provider_failure" and "anthropic" in self._case.api
        pieces = EVERY_API[self._case.api].pieces(act.reply)
        return "terminal" in act.parts(self._case) or (
            "anthropic" in self._case.api and act.at == len(pieces) - 1
        )

    def _may_start_over(self, act):
        case, parts = self._case, act.parts(self._case)
        if act.seam or ("tool" in parts and "tool" not in self._held):
            return False
        if "text" not in parts or "text" in self._held or case.retracts or case.rung == "held":
            return True
        return case.rung == "lead_in" and len(self._text_of(act)) <= LEAD_IN

    def _text_of(self, act):
        sent = EVERY_API[self._case.api].pieces(act.reply)[: act.at]
        return hear(self._case.api, b"".join(piece.data for piece in sent if piece.part != "trailer")).text

    def _is_whole(self, act):
        case = self._case
        if act.answer is None or act.how in (None, "pause"):
            return act.answer is not None
        # An error counts even after a finish reason. And Gemini has no terminal event, so garbage after
        # its finish reason is a last chunk without one.
        spoiled = act.how == "overload" or (act.how == "garbage" and "gemini" in case.api)
        ended = case.streamed and "terminal" in act.parts(case)
        return (ended and not spoiled) or lacks_only_message_stop(case, act)

    def _produced(self, act):
        case = self._case
        if act.status != 200 or not case.streamed:
            return act.status == 200
        if act.flaw:
            return act.flaw != "provider_failure" or bool(act.reply.thinking or act.reply.text)
        opened = act.reply.thinking and (act.at or 0) >= _EVENTS_THAT_OPEN_THINKING.get(case.api, 1 << 30)
        return bool(act.parts(case) - {"opening"} or opened)

    def _another_key_is_left(self, act):
        untried = set(POOL) - self._failed_keys
        return act.status in (401, 429) and act.key in untried and len(untried) > 1
