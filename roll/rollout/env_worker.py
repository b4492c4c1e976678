"""Holds envs, and the episodes in progress on them."""

import asyncio
from bdb import BdbQuit
from functools import partial

from roll.config.schema import Config
from roll.envs.runner import EnvRunner
from roll.model.files import unusable_model
from roll.outbox import Outbox
from roll.records import Episode, Reply, Request, Slot, Task
from roll.rollout.chat import Chat
from roll.rollout.episode import Player


class EnvWorker:
    """Runs each episode until it needs a reply, parks it there, and reports to the driver."""

    def __init__(self, config: Config, model_dir: str) -> None:
        self._config = config
        with unusable_model():
            self._chat = Chat(model_dir)
        self._envs: dict[Slot, EnvRunner] = {}  # training envs live for the whole run
        self._live: dict[Slot, asyncio.Task[Episode]] = {}
        self._parked: dict[Slot, asyncio.Future[Reply]] = {}
        self._outbox: Outbox[Request | Episode] = Outbox()

    async def exchange(
        self, items: dict[Slot, Task | Reply], lockstep: bool
    ) -> dict[Slot, Request | Episode]:
        """Starts or resumes episodes. Returns the next request of each, or its end."""
        for slot, item in items.items():
            if isinstance(item, Task):
                self._live[slot] = asyncio.create_task(self._play(item))
                self._live[slot].add_done_callback(partial(self._outbox.put, slot))
            else:
                self._parked.pop(slot).set_result(item)
        results = await self._outbox.take(len(items) if lockstep else None)
        for slot, result in results.items():
            if isinstance(result, Episode):
                del self._live[slot]
        return results

    async def close(self) -> None:
        for playing in self._live.values():
            playing.cancel()
        await asyncio.gather(*self._live.values(), return_exceptions=True)
        await asyncio.gather(*(env.close() for env in self._envs.values()))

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
            for playing in set(self._live.values()) - {asyncio.current_task()}:
                playing.cancel()  # or each would stop at the same breakpoint
            raise
        finally:
            if not training:
                await env.close()

    async def _park(self, slot: Slot, request: Request) -> Reply:
        self._parked[slot] = asyncio.get_running_loop().create_future()
        self._outbox.put(slot, request)
        return await self._parked[slot]
