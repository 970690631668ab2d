"""Bytes that many requests hold at once, counted against one limit."""


class Pool:
    def __init__(self) -> None:
        self.used = 0


class Share:
    """One request's part of a pool."""

    __slots__ = ("_pool", "size")

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.size = 0

    def resize(self, size: int) -> int:
        """Returns the pool's new total."""
        self._pool.used += size - self.size
        self.size = size
        return self._pool.used
