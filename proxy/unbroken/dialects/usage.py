"""Token counts in an answer that is not streamed, under each API's names."""

from unbroken.dialects.jsontext import Document
from unbroken.recovery.events import Usage

_INPUT = ("input_tokens", "prompt_tokens", "inputTokens", "promptTokenCount", "prompt_eval_count")
_OUTPUT = ("output_tokens", "completion_tokens", "outputTokens", "candidatesTokenCount", "eval_count")


def usage_in(answer: Document) -> Usage | None:
    counts = answer.get("usage") or answer.get("usageMetadata")
    source = counts if isinstance(counts, dict) else answer

    def total(*names: str) -> int | None:
        found = [count for name in names if isinstance(count := source.get(name), int)]
        return sum(found) if found else None

    usage = Usage(total(*_INPUT), total(*_OUTPUT, "thoughtsTokenCount"))
    return None if usage == Usage() else usage
