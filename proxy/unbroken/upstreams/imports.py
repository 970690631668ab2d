import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def blocking_imports(*packages: str) -> Iterator[None]:
    """Keep a library from loading optional `packages` that nobody has asked for."""
    unloaded = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]
