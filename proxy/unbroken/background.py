"""A server on a thread and an event loop of its own, so that any program can use it, sync or async."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Self


class BackgroundServer:
    """Use it in `with` or `async with`."""

    def __init__(self, serving: Callable[[], AbstractAsyncContextManager[str]]) -> None:
        self._serving = serving
        self._thread: threading.Thread | None = None

    @property
    def url(self) -> str:
        if self._thread is None:
            raise RuntimeError("it has a URL only inside its 'with' block")
        return self._url.result()

    def __enter__(self) -> Self:
        self._start()
        try:
            self._url.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._stop().join()

    async def __aenter__(self) -> Self:
        self._start()
        try:
            await asyncio.shield(asyncio.wrap_future(self._url))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self._stop().join)

    def _start(self) -> None:
        if self._thread is not None:
            raise RuntimeError("it is running already")
        self._url: Future[str] = Future()
        self._stopping: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="unbroken", daemon=True
        )
        self._thread.start()

    def _stop(self) -> threading.Thread:
        thread, self._thread = self._thread, None
        assert thread is not None
        self._stopping.set_result(None)
        return thread

    async def _serve(self) -> None:
        try:
            async with self._serving() as url:
                self._url.set_result(url)
                await asyncio.wrap_future(self._stopping)
        except Exception as error:
            if self._url.done():
                raise
            self._url.set_exception(error)
