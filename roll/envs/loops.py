"""What it takes to run users' code beside our event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

_TICKS = 20
DEBUGGING = threading.Lock()  # held by an env's thread that has opened pdb


class EnvTimeout(Exception):
    """An env's method passed its deadline."""


@contextmanager
def outside_loop() -> Iterator[None]:
    """Hides the running loop, so that the code inside may call asyncio.run."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


@asynccontextmanager
async def deadline(seconds: float, what: str) -> AsyncIterator[None]:
    """Counts in ticks, so that time in which other envs or pdb hold the thread is left out."""
    loop = asyncio.get_running_loop()
    timer: asyncio.Handle

    def tick(left: int) -> None:
        nonlocal timer
        if DEBUGGING.locked():
            left = _TICKS
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            timeout.reschedule(loop.time())

    timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
    try:
        async with asyncio.timeout(None) as timeout:
            yield
    except TimeoutError:
        if timeout.expired():
            raise EnvTimeout(f"{what} took more than {seconds:g} s") from None
        raise
    finally:
        timer.cancel()
