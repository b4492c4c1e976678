"""Holds one connection to an MCP server, through the `mcp` package.

The package is async and envs are not, so all connections live on one background event loop.
"""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import Context
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from roll.errors import summary_of
from roll.tools.mcp import launcher
from roll.tools.mcp.settings import ServerSettings
from roll.utils import deadlines
from roll.utils.blocking import TICK, give_up_if_expired

T = TypeVar("T")
_SECONDS_TO_START = 120  # `npx` and `uvx` may download the server first
_SECONDS_OF_START_SLOT = 10  # after this long, a slow start no longer keeps others waiting
_SECONDS_TO_CLOSE = 10
_MAX_MESSAGE_BYTES = 64 * 2**20  # the package's default is too small for screenshots
_STDERR_BYTES, _STDERR_SHOWN = 16_000, 1000

# Without a handler, Python would print the package's log, which quotes a server's raw output.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
_loop = asyncio.new_event_loop()
threading.Thread(target=Context().run, args=[_loop.run_forever], name="mcp", daemon=True).start()


class ServerFailed(Exception):
    """An MCP server didn't start, died or can't be reached. The message holds no secret."""


class SessionExpired(ServerFailed):
    """An HTTP server no longer knows the session, so it has not run the request."""


class RequestRefused(Exception):
    """A working server answered a request with an error."""


class Session:
    """Connects in the background. For a stdio server, a session is a process.

    `start_slots` limits how many sessions start at once. The methods may be called on any thread.
    """

    def __init__(self, settings: ServerSettings, start_slots: asyncio.Semaphore | None) -> None:
        self._settings, self._start_slots = settings, start_slots
        self._client: Client | None = None
        self._cause, self._stderr = "", b""
        self._is_queued = True  # for one of `start_slots`
        self._requests: set[asyncio.Task[Any] | None] = set()
        self._started, self._stopping = asyncio.Event(), asyncio.Event()
        self.is_usable = True
        self._ended = _submit(self._run())

    def wait_until_started(self) -> None:
        """Waits until the session starts or fails. Queueing is exempt from the env's timeout."""
        future = _submit(self._started.wait())
        while not wait([future], TICK).done:
            give_up_if_expired()
            if self._is_queued and (deadline := deadlines.current.get()):
                deadline.restart()

    def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Returns the result of `send(client)`. The env's deadline limits the wait."""
        future = _submit(self._request(send))
        try:
            while not wait([future], TICK).done:
                give_up_if_expired()
        finally:
            future.cancel()
        return future.result()

    def stop(self, after_requests: bool = False) -> None:
        """Begins to end the session, either at once or when its open requests have finished."""
        self.is_usable = False
        _submit(self._stop(after_requests))

    def wait_until_ended(self) -> None:
        wait([self._ended], _SECONDS_TO_CLOSE)

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    async def _stop(self, after_requests: bool) -> None:
        if after_requests and self._requests:
            await asyncio.wait([*filter(None, self._requests)])
        self._stopping.set()

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        self._requests.add(task := asyncio.current_task())
        try:
            await self._started.wait()
            if self._client is None:
                raise ConnectionError(self._cause or "the connection has closed")
            return await send(self._client)
        except Exception as error:
            if _is_answer(error):
                raise RequestRefused(self._settings.redact(str(error))) from None
            self.is_usable = False
            if self._settings.command:  # the end of the server's stderr may still be in the pipe
                await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=1)
            kind = SessionExpired if isinstance(error, SessionNotFoundError) else ServerFailed
            raise kind(self._describe(self._cause or _root_cause(error))) from None
        finally:
            self._requests.discard(task)

    def _describe(self, cause: str) -> str:
        redact = self._settings.redact
        text = f"the MCP server {self._settings.name} failed: {redact(cause).rstrip('.')}."
        if lines := redact(self._stderr.decode(errors="replace"))[-_STDERR_SHOWN:].splitlines():
            text += " Its stderr ends with:" + "".join(f"\n> {line.strip()}" for line in lines)
        return text

    async def _run(self) -> None:
        """Lasts as long as the session. anyio needs one task to both open and close a client."""

        async def stop_when_asked() -> None:
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stop_when_asked)
                async with self._start_slots or nullcontext():
                    self._is_queued = False
                    tasks.start_soon(self._connect)
                    with anyio.move_on_after(_SECONDS_OF_START_SLOT):
                        await self._started.wait()
                with anyio.move_on_after(_SECONDS_TO_START) as limit:
                    await self._started.wait()
                if limit.cancelled_caught:
                    self._cause = f"it didn't answer within {_SECONDS_TO_START} s of its start"
                    self._stopping.set()
        except Exception as error:
            self._cause = self._cause or _root_cause(error)
        finally:
            self._client, self.is_usable = None, False
            self._started.set()
            self._stopping.set()

    async def _connect(self) -> None:
        """Opens the client, and keeps it open until this task is cancelled."""
        async with AsyncExitStack() as stack:
            # Only the handshake of the protocol versions before 2026-07-28 opens a session over
            # HTTP, and some older servers crash on the newer one. So that handshake comes first.
            try:
                self._client = await stack.enter_async_context(self._new_client("legacy"))
            except Exception as error:
                if not _is_answer(_first_of(error)):
                    raise
                self._client = await stack.enter_async_context(self._new_client("auto"))
            self._started.set()
            await anyio.sleep_forever()

    def _new_client(self, mode: str) -> Client:
        transport = self._stdio() if self._settings.command else self._http()
        return Client(transport, mode=mode, cache=None, validate_tool_results=False)

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        settings = self._settings
        parameters = StdioServerParameters(
            command=sys.executable,
            args=["-I", "-S", launcher.__file__, str(os.getpid()), *settings.command],
            env=dict(settings.env),
            cwd=settings.cwd,
        )
        # A server may print its secrets, so its stderr is kept in memory and goes to no file.
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        _loop.add_reader(reader, self._read_stderr, reader)
        try:
            with open(writer, "w") as stderr:
                async with stdio_client(parameters, stderr) as streams:
                    stderr.close()
                    yield streams
        finally:
            _loop.remove_reader(reader)
            with suppress(BlockingIOError):
                self._stderr += os.read(reader, 2**16)
            os.close(reader)

    def _read_stderr(self, reader: int) -> None:
        if data := os.read(reader, 2**16):
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
            return
        _loop.remove_reader(reader)  # the launcher has ended, so the server has too
        if self._client:
            self.is_usable = False
            self._stopping.set()

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=dict(self._settings.headers),
                timeout=httpx2.Timeout(None, connect=30),  # the env's timeout limits a call
                event_hooks={"response": [_raise_unless_served]},
            ) as client,
            streamable_http_client(
                self._settings.url,
                http_client=client,
                max_sse_event_size=_MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,  # so that the error reaches the request
            ) as streams,
        ):
            yield streams


def _submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop)


async def _raise_unless_served(response: httpx2.Response) -> None:
    """Fails a request that never reached a tool. The package would word it as a tool's error."""
    status = response.status_code
    if response.request.method == "POST" and (status in (401, 403, 429) or status >= 500):
        raise httpx2.RequestError(f"HTTP {status} {response.reason_phrase}")


def _is_answer(error: BaseException) -> bool:
    """Returns whether the error is a working server's answer, rather than a lost connection."""
    is_lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
    return isinstance(error, MCPError) and not is_lost


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _root_cause(error: BaseException) -> str:
    error = _first_of(error)
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    is_worded = isinstance(error, MCPError | ConnectionError | httpx2.RequestError)
    return str(error) if is_worded and str(error) else summary_of(error)
