"""Helpers for asyncio, most of them for running users' code beside our event loop."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def gather_or_cancel(*jobs: Awaitable[Any]) -> list[Any]:
    """Like asyncio.gather, but the first failure cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first_to_finish(*jobs: Awaitable[T]) -> T:
    """Returns the result of the job that ends first, or raises its error. Cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


@types.coroutine
def drive(awaitable: Awaitable[Any], run: Callable[..., Any]) -> Generator[Any, Any, Any]:
    """Awaits `awaitable`, passing each stretch of its code between two awaits through `run`.

    `run(function, argument)` must return `function(argument)`. It can set things up around that
    call, such as an env's own random state, which other tasks then never see.
    """
    steps = awaitable.__await__()
    resume: Any = steps.send
    value = None
    while True:
        try:
            waiting_for = run(resume, value)
        except StopIteration as done:
            return done.value
        try:
            resume, value = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, value = steps.throw, error


@contextmanager
def outside_loop() -> Iterator[None]:
    """Hides the running event loop, so that the code inside may call asyncio.run."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
