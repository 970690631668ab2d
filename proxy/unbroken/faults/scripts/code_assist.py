from unbroken.faults.scripts import gemini
from unbroken.faults.scripts.reply import Events, Json, Reply


def _wrapped(reply: Reply, chunk: Json) -> Json:
    return {"response": chunk, "traceId": f"trace_{reply.id}"}


def unstreamed(reply: Reply) -> Json:
    return _wrapped(reply, gemini.unstreamed(reply))


def streamed(reply: Reply) -> Events:
    return ((part, _wrapped(reply, chunk)) for part, chunk in gemini.streamed(reply))
