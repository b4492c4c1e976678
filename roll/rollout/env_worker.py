"""Holds envs, and the episodes in progress on them."""

import asyncio
from bdb import BdbQuit
from functools import partial
from typing import NamedTuple

from roll.config.schema import Config
from roll.envs.runner import EnvRunner
from roll.model.files import unusable_model
from roll.records import Episode, Reply, Request, Slot, Task
from roll.rollout.chat import Chat
from roll.rollout.episode import Player


class Report(NamedTuple):
    requests: dict[Slot, Request]
    finished: list[Episode]


class EnvWorker:
    """Runs each episode until it needs a reply, parks it there, and reports to the driver."""

    def __init__(self, config: Config, model_dir: str) -> None:
        self._config = config
        with unusable_model():
            self._chat = Chat(model_dir)
        self._envs: dict[Slot, EnvRunner] = {}  # training envs live for the whole run
        self._live: set[asyncio.Task[Episode]] = set()
        self._parked: dict[Slot, asyncio.Future[Reply]] = {}
        self._events: asyncio.Queue[tuple[Slot, Request] | asyncio.Task[Episode]] = asyncio.Queue()

    async def start(self, tasks: dict[Slot, Task]) -> Report:
        for task in tasks.values():
            playing = asyncio.create_task(self._play(task))
            playing.add_done_callback(self._events.put_nowait)
            self._live.add(playing)
        return await self._report(len(tasks))

    async def advance(self, replies: dict[Slot, Reply]) -> Report:
        for slot, reply in replies.items():
            self._parked.pop(slot).set_result(reply)
        return await self._report(len(replies))

    async def close(self) -> None:
        for playing in self._live:
            playing.cancel()
        await asyncio.gather(*self._live, return_exceptions=True)
        await asyncio.gather(*(env.close() for env in self._envs.values()))

    async def _report(self, running: int) -> Report:
        """Waits until each running episode has parked or ended."""
        report = Report({}, [])
        for _ in range(running):
            event = await self._events.get()
            if isinstance(event, tuple):
                report.requests[event[0]] = event[1]
            else:
                self._live.remove(event)
                report.finished.append(event.result())
        return report

    async def _play(self, task: Task) -> Episode:
        training = task.split == "train"
        env = self._envs.get(task.slot) if training else None
        if env is None:
            config = self._config.envs[task.slot.env]
            args = config.args | config.eval_args if task.split == "eval" else config.args
            env = EnvRunner(config.type, args, config.timeout)
        if training:
            self._envs[task.slot] = env
        generate = partial(self._park, task.slot)
        try:
            return await Player(self._config, self._chat, env, task, generate).play()
        except BdbQuit:
            for playing in self._live - {asyncio.current_task()}:
                playing.cancel()  # or each would stop at the same breakpoint
            raise
        finally:
            if not training:
                await env.close()

    async def _park(self, slot: Slot, request: Request) -> Reply:
        self._parked[slot] = asyncio.get_running_loop().create_future()
        self._events.put_nowait((slot, request))
        return await self._parked[slot]
