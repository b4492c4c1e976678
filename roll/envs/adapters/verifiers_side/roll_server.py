"""Plays the episodes of one verifiers environment for roll.

Reads its settings as JSON from stdin, and writes one line of JSON to stdout once it has loaded or
failed. Each connection to the Unix socket in `argv[1]` is then one episode: roll sends a line with
the episode's chat endpoint and seed, and gets a line with the result.
"""

import asyncio
import json
import math
import os
import secrets
import signal
import sys
import traceback
from contextlib import AsyncExitStack, closing
from importlib import metadata
from statistics import fmean
from typing import Any

Json = dict[str, Any]
_VERSION = "0.4."  # roll_chat and roll_loading use modules that verifiers changes between releases
_LIMITS = ("max_turns", "context_length_exceeded")  # the error codes of roll's chat endpoint


class ChatProxy:
    """Passes verifiers' chat requests on to the endpoint of the episode that makes them.

    verifiers keeps an HTTP client open for every address that it is given, so an address for each
    episode would leak clients. So all episodes use this proxy, and a header tells them apart.
    """

    def __init__(self) -> None:
        self.traces: dict[str, tuple[Any, Json]] = {}  # each trace, and its episode's request
        self._prefix = f"/{secrets.token_hex(16)}"

    async def start(self, stack: AsyncExitStack) -> str:
        """Starts serving, and returns the base URL."""
        import aiohttp.web

        self._http = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
            )
        )
        server = aiohttp.web.Server(self._handle, access_log=None, handler_cancellation=True)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
        stack.callback(listener.close)
        return f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}{self._prefix}/v1"

    async def _handle(self, request: Any) -> Any:
        from aiohttp import web

        found = self.traces.get(request.headers.get("X-Session-ID", ""))
        if not found or not request.path.startswith(f"{self._prefix}/v1/"):
            message = "roll serves only the policy. Give a judge a base_url of its own."
            return web.json_response({"error": {"message": message}}, status=400)
        trace, episode = found
        url = episode["url"] + request.path.removeprefix(f"{self._prefix}/v1")
        headers = {"Authorization": f"Bearer {episode['key']}"}
        async with self._http.post(
            url, data=await request.content.read(), headers=headers
        ) as reply:
            body = await reply.read()
        if reply.status == 400 and (code := json.loads(body)["error"].get("code")) in _LIMITS:
            trace.stop(code)  # verifiers scores a trace that has stopped, but not one that failed
        return web.Response(body=body, status=reply.status, content_type=reply.content_type)


class EpisodeServer:
    """Loads the environment and its tasks, and plays one episode for each connection."""

    def __init__(self, settings: Json, proxy: ChatProxy, proxy_url: str) -> None:
        from roll_loading import load_environment, split_tasks
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        args = settings["args"]
        holdout, max_tasks = args.pop("holdout", 0), args.pop("max_tasks", None)
        self.env, self._role = load_environment(settings["id"], args)
        self._tasks = split_tasks(self.env.taskset, holdout, max_tasks)
        client = EvalClientConfig(base_url=proxy_url, api_key_var="ROLL_NEEDS_NO_KEY")
        self._proxy, self._context = proxy, ModelContext(model="policy", client=client)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Plays one episode, and cancels it if roll hangs up first."""
        with closing(writer):
            if not (request := json.loads(await reader.readline() or "{}")):
                return  # roll only checks that the server still answers
            episode = asyncio.create_task(self._play(request))
            hung_up = asyncio.create_task(reader.read())
            hung_up.add_done_callback(lambda _: episode.cancel())
            try:
                result = await episode
            except asyncio.CancelledError:
                result = {"error": "the episode was cancelled", "details": ""}
            except Exception as error:
                result = {"error": _summary(error), "details": traceback.format_exc()}
            finally:
                hung_up.cancel()
            writer.write(json.dumps(result).encode() + b"\n")

    async def _play(self, request: Json) -> Json:
        tasks, trace_ids = self._tasks[request["split"]], []
        task = tasks[request["seed"] % len(tasks)]

        def register(trace: Any) -> None:
            trace_ids.append(trace.id)
            self._proxy.traces[trace.id] = trace, request

        try:
            episode = await self.env.run_episode(task, self._context, on_trace=register)
        finally:
            for id in trace_ids:
                self._proxy.traces.pop(id, None)
        if not self.env.complete(episode):
            error = episode.last_error or next(t.last_error for t in episode.traces if t.last_error)
            summary = f"{error.type}: {error.message}"
            return {"error": summary, "details": error.traceback or summary}
        traces = episode.by_agent[self._role]
        for trace in traces:  # verifiers counts a reward that took too long as 0
            if trace.is_timeout and trace.stop_condition != "agent_timeout":
                raise TimeoutError(f"verifiers stopped the episode with {trace.stop_condition}")
        rewards = [{k: r.value for k, r in t.rewards.items() if r is not None} for t in traces]
        metrics = _means([{k: v for k, v in t.metrics.items() if v is not None} for t in traces])
        return {
            "rewards": _means(rewards),
            "metrics": {name: value for name, value in metrics.items() if math.isfinite(value)},
            "record": {"task": task.data.idx, "stop_condition": traces[-1].stop_condition},
        }


def _means(reports: list[dict[str, float]]) -> dict[str, float]:
    """Averages over the policy's traces. Most environments run the policy once in an episode."""
    names = dict.fromkeys(name for report in reports for name in report)
    return {name: fmean(report.get(name, 0.0) for report in reports) for name in names}


def _summary(error: BaseException) -> str:
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        # pydantic's own message repeats the values, which may be secret.
        return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def _check_version(install: str) -> None:
    try:
        version = metadata.version("verifiers")
    except metadata.PackageNotFoundError:
        raise ValueError(f"{sys.executable} has no verifiers. {install}") from None
    if not version.startswith(_VERSION):
        raise ValueError(f"{sys.executable} has verifiers {version}. {install}")


async def _start(settings: Json, socket_path: str, stack: AsyncExitStack) -> None:
    _check_version(settings["install"])
    proxy = ChatProxy()
    url = await proxy.start(stack)
    # A judge without a base_url would otherwise send the episodes to Prime Intellect's service.
    os.environ["PRIME_INFERENCE_URL"] = url
    bypassed = filter(None, [os.environ.get("no_proxy"), os.environ.get("NO_PROXY"), "127.0.0.1"])
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(bypassed)
    server = EpisodeServer(settings, proxy, url)
    await stack.enter_async_context(server.env.serving())
    listener = await asyncio.start_unix_server(server.serve, socket_path, backlog=1024)
    stack.callback(listener.close)


async def _main(socket_path: str) -> None:
    status_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the environment prints must stay out of the status line
    settings, stopping = json.load(sys.stdin), asyncio.Event()
    async with AsyncExitStack() as stack:
        try:
            await _start(settings, socket_path, stack)
            status = {"socket": socket_path}
        except Exception as error:
            status = {"error": _summary(error)}
            if isinstance(error, ImportError):
                status["error"] += f"\nInstall it with {sys.executable} -m pip install PACKAGE"
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        print(json.dumps(status), file=status_pipe, flush=True)
        await stopping.wait()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
