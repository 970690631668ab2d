"""Every content coding, in both directions."""

import gzip
import json
import os
import zlib

import brotli
import pytest

from tests.support.rig import ANSWER, again, stream_of
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Piece
from unbroken.recovery.codings import CodingError, Decoder, TooLargeError, decode, zstd

CHAT = APIS["chat"]
every_coding = pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("br", lambda data: brotli.compress(data, quality=1)),
        ("zstd", zstd.compress),
    ],
    ids=["gzip", "deflate", "bare deflate", "br", "zstd"],
)


@every_coding
@pytest.mark.parametrize("step", [1, 4096, 1 << 20])
def test_a_body_decodes_however_it_is_split(coding, compress, step):
    plain = os.urandom(500) + b"long " * 40_000
    data, decoder = compress(plain), Decoder(coding, len(plain))
    assert b"".join(decoder.feed(data[at : at + step]) for at in range(0, len(data), step)) == plain
    assert decoder.finished


@every_coding
def test_a_body_that_is_too_large_cut_or_damaged_is_refused(coding, compress):
    data = compress(b"x" * 1_000_000)
    with pytest.raises(TooLargeError):
        decode(coding, data, 999_999)
    for bad in (data[:-3], b"\xff" * 20):
        with pytest.raises(CodingError):
            decode(coding, bad, 1 << 30)


@every_coding
async def test_a_compressed_request_is_protected_and_passes_as_it_came(start, coding, compress):
    rig = await start(Act(ANSWER, Fault("reset", "thinking")), Act(again(ANSWER)))
    body = compress(json.dumps(CHAT.request).encode())
    assert (await rig.send("POST", CHAT.path, data=body, headers={"Content-Encoding": coding})).says(ANSWER)
    assert [received.body for received in rig.provider.received] == [body, body]


def in_brotli(reply):
    state = brotli.Compressor()
    pieces = [Piece(piece.part, state.process(piece.data) + state.flush()) for piece in CHAT.pieces(reply)]
    return {"pieces": [*pieces, Piece("terminal", state.finish())], "headers": {"Content-Encoding": "br"}}


async def test_a_brotli_stream_that_nobody_asked_for_is_relayed_and_recovered(start):
    cut = Act(fault=Fault("reset", "thinking"), **in_brotli(ANSWER))
    rig = await start(Act(**in_brotli(ANSWER)), cut, Act(**in_brotli(again(ANSWER))))
    whole = await rig.ask()
    assert (whole.body, whole.headers.get("Content-Encoding")) == (stream_of("chat", ANSWER), None)
    assert (await rig.ask()).says(ANSWER)
    assert rig.requests == [3]
