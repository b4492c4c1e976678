"""Decides which session serves a call to an MCP server: the episode's own, or a shared one."""

import asyncio
import atexit
import hashlib
import os
import threading
from dataclasses import astuple
from typing import Any
from weakref import WeakSet

from mcp import Client

from roll.errors import ConfigError
from roll.tools.base import ToolResult, starting_or_stopping
from roll.tools.functions import shorten
from roll.tools.mcp.content import to_result, to_schema
from roll.tools.mcp.session import RequestRefused, ServerFailed, Session, SessionExpired
from roll.tools.mcp.settings import ServerSettings
from roll.types import Tools
from roll.utils import process_state
from roll.utils.blocking import TICK, give_up_if_expired

_MAX_PAGES = 1000  # of a list of tools
_servers: dict[ServerSettings, "_Server"] = {}


class McpTools:
    """The `ToolSource` for one MCP server and one env object."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._server = _servers.setdefault(settings, _Server(settings))
        self._server.users.add(self)
        self._session: Session | None = None  # opened by an episode's first call
        tools = self._server.tools()
        self.schemas: Tools = [settings.redact(to_schema(tool)) for tool in tools]
        self.read_only = {t.name for t in tools if t.annotations and t.annotations.read_only_hint}

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            try:
                result = self._call(name, arguments)
            except SessionExpired:
                if not self._settings.shared:  # the episode's state is lost
                    raise
                result = self._call(name, arguments)
        except RequestRefused as error:
            result = f"Error: {error}"
        return shorten(self._settings.redact(result))

    def reset(self) -> None:
        if session := self._session:
            self._session = None
            with starting_or_stopping():
                session.stop()
                session.wait_until_ended()

    def close(self) -> None:
        self.reset()
        self._server.users.discard(self)
        # A run keeps a shared server, or each evaluation would start it again.
        if not (self._server.users or process_state.in_run()):
            self._server.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only enough to find the settings again, because they may hold secrets."""
        return _restore, (self._settings.name, _checksum(self._settings))

    def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._settings.shared:
            session = self._server.shared_session()
        else:
            session = self._session = self._session or self._server.new_session()
        with starting_or_stopping():
            session.wait_until_started()
        try:
            return to_result(session.request(lambda client: client.call_tool(name, arguments)))
        except RequestRefused:
            raise
        except BaseException:
            # The server may be hung. Other episodes' calls may still finish on a shared session,
            # while later calls get a new one.
            session.stop(after_requests=True)
            raise


class _Server:
    """Holds what a process's envs share of one server: its list of tools, and its sessions."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.users: WeakSet[McpTools] = WeakSet()
        self._tools: list[Any] | None = None
        self._shared: Session | None = None
        self._sessions: list[Session] = []
        self._lock, self._listing = threading.RLock(), threading.Lock()
        # If a whole batch's processes started at once, all of them might miss the env's timeout.
        self._start_slots = asyncio.Semaphore(os.cpu_count() or 1) if settings.command else None

    def tools(self) -> list[Any]:
        """Returns the server's tools, which are listed once so that all episodes see the same."""
        while not self._listing.acquire(timeout=TICK):
            give_up_if_expired()
        try:
            if self._tools is None:
                self._tools = self._list_tools()
                process_state.undo_later(self.close)
            return self._tools
        finally:
            self._listing.release()

    def new_session(self) -> Session:
        with self._lock:
            self._sessions = [each for each in self._sessions if not each.has_ended]
            self._sessions.append(session := Session(self._settings, self._start_slots))
        return session

    def shared_session(self) -> Session:
        with self._lock:
            if not (self._shared and self._shared.is_usable):
                self._shared = self.new_session()
            return self._shared

    def close(self) -> None:
        """Ends every session. A later call opens a new one."""
        with self._lock:
            sessions, self._sessions, self._tools = self._sessions, [], None
            for session in sessions:
                session.stop()
        for session in sessions:
            session.wait_until_ended()

    def _list_tools(self) -> list[Any]:
        settings, tools = self._settings, []
        session = self.shared_session() if settings.shared else self.new_session()
        try:
            if not (tools := session.request(_all_tools)):
                raise RequestRefused("its list of tools is empty")
            return tools
        except RequestRefused as error:
            raise ConfigError(f"the MCP server {settings.name} gave no tools: {error}") from None
        except ServerFailed as error:
            raise ConfigError(f"{error}\n{_advice(settings, str(error))}") from None
        except BaseException as error:
            error.add_note(f"The MCP server {settings.name} had not listed its tools by then.")
            raise
        finally:
            if not (tools and settings.shared):
                session.stop()
                session.wait_until_ended()


async def _all_tools(client: Client) -> list[Any]:
    tools, cursor = dict[str, Any](), None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return [*tools.values()]
    raise ConnectionError(f"its list of tools has more than {_MAX_PAGES} pages")


def _advice(settings: ServerSettings, failure: str) -> str:
    """Says what to do about a server that failed at its first use."""
    if settings.command:
        return (
            "Check that its command runs in a terminal. A server inherits only basic variables, "
            "such as PATH and HOME, so give it any others under env."
        )
    if "HTTP 401" in failure or "HTTP 403" in failure:
        return "Give it a valid key under headers, as in {Authorization: Bearer ...}."
    address = settings.redact(settings.url.partition("?")[0].rpartition("@")[2])
    return f"Start the server at {address}, or correct its url, which usually ends in /mcp."


def _checksum(settings: ServerSettings) -> bytes:
    """Returns a hash that tells same-named servers apart, and is too short to reveal a secret."""
    return hashlib.sha256(repr(astuple(settings)).encode()).digest()[:2]


def _restore(name: str, checksum: bytes) -> McpTools:
    """Unpickles with the settings that this process has been given, which may have a new key."""
    named = [settings for settings in [*_servers] if settings.name == name]
    found = [settings for settings in named if _checksum(settings) == checksum] or named
    if len(found) != 1:
        raise ConfigError(
            f"a saved env state uses the MCP server {name}, and {len(found)} servers of that name "
            "are known. Build the Toolbox in the env's __init__, and give each server its own name"
        )
    return McpTools(found[0])


@atexit.register
def _close_all(owner_pid: int = os.getpid()) -> None:
    if os.getpid() == owner_pid:  # a fork inherits its parent's exit handlers
        for server in [*_servers.values()]:
            server.close()
