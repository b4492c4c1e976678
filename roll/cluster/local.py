"""Runs a worker in the calling process, so that pdb steps from the driver straight into it."""

import inspect
import logging
import time
import traceback
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from roll.cluster.client import MethodCall, Result, Worker, WorkerClient, call_deadline
from roll.cluster.memory import is_out_of_memory, memory_advice
from roll.errors import RunError
from roll.monitor.tracing import tracer, worker
from roll.utils.blocking import run_interruptibly
from roll.utils.deadlines import progress_count
from roll.utils.outlines import with_whole_requests

log = logging.getLogger(__name__)

# The timeline shows each worker method, or all methods of an attribute, under a phase of the step.
_METHODS_BY_PHASE = {
    "rollout": "start_batch submit poll",
    "update": "critic update",
    "sync": "sender begin_weights load_weights commit_weights",
    "save": "write_episodes write_env_states saver checkpoints "
    "end_training begin_export next_export_chunk add_to_export",
}
_PHASES = {name: phase for phase, names in _METHODS_BY_PHASE.items() for name in names.split()}
_NOT_LOGGED = ("submit", "poll")  # without lockstep, they are called 100 times a second


class LocalClient(WorkerClient[Worker]):
    node = "127.0.0.1"
    on_driver_node = True
    is_remote = False

    def __init__(self, stall_timeout: float | None = None) -> None:
        self._stall_timeout = stall_timeout

    async def build(self, name: str, worker_class: str, *args: Any) -> None:
        self._name = name
        self.target = await self._supervise("build", lambda: resolve_name(worker_class)(*args))

    async def run(self, function: Callable[..., Result], *args: Any) -> Result:
        return function(*args)

    async def restart(self) -> None:
        raise RunError("A worker in the driver's process can't be restarted")

    async def send(self, call: MethodCall) -> Any:
        # Awaiting a Ray object reference fetches the result of a remote worker's `call_ref`.
        args = [await _awaited(arg) for arg in call.args]
        if call.method == "submit":  # a sampler gets whole requests, wherever their envs run
            args = [*map(with_whole_requests, args)]
        method = attrgetter(call.method)(self.target)
        return await self._supervise(call.method, partial(method, *args))

    async def _supervise(self, method: str, function: Callable[[], Any]) -> Any:
        """Calls `function` with a deadline and a trace span. Adds advice to a memory error."""
        caller, start = worker.get(), time.perf_counter()
        worker.set(self._name)
        try:
            with tracer.span(_phase_of(method), call=method):
                limits = self._stall_timeout, progress_count, self.is_stopping
                async with call_deadline(method, *limits, self._hung):
                    return await _awaited(run_interruptibly(function))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # the frames hold the activations
            cause = str(error).strip() or type(error).__name__
            message = f"{self._name} ran out of memory in `{method}`: {cause}"
            raise RunError(f"{message}\n{memory_advice(self._name)}".strip()) from error
        finally:
            if method not in _NOT_LOGGED:
                log.debug("%s took %.3f s", method, time.perf_counter() - start)
            worker.set(caller)

    def _hung(self, how: str) -> RunError:
        return RunError(f"{self._name} {how}")


def _phase_of(method: str) -> str:
    return _PHASES.get(method.partition(".")[0], method)


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
