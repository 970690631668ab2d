"""Content codings for the soak's clients and providers. None stands for no coding."""

import sys
import zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_WINDOWS = {"gzip": 31, "deflate": 15}
CODINGS = (*_WINDOWS, "zstd")


def compressor(coding):
    """A function from a body's next part to bytes that decode to all of that part at once."""
    if coding is None:
        return lambda data, last: data
    if coding == "zstd":
        coder = zstd.ZstdCompressor(1)
        return lambda data, last: coder.compress(data, coder.FLUSH_FRAME if last else coder.FLUSH_BLOCK)
    coder = zlib.compressobj(1, wbits=_WINDOWS[coding])
    return lambda data, last: coder.compress(data) + coder.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)


def compress(coding, data):
    return compressor(coding)(data, last=True)


def decompress(coding, data):
    if coding is None:
        return data
    return zstd.decompress(data) if coding == "zstd" else zlib.decompress(data, _WINDOWS[coding])
