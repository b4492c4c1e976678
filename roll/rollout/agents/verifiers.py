"""Plays an episode of a verifiers environment, which calls our chat endpoint as an agent does."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from roll.envs.adapters.verifiers import shared_server
from roll.envs.registry import env_args
from roll.envs.runner import env_deadline
from roll.errors import EnvFailed, EnvTimeout
from roll.rollout.agents.endpoint import Address
from roll.rollout.agents.runner import AgentRunner


class VerifiersRunner(AgentRunner):
    """Uses a verifiers env server, which the env's episodes share, as the agent."""

    async def _run_agent(self) -> Any:
        settings = self.env_config
        self._server = shared_server(
            settings.type.partition(":")[2], env_args(settings, self.task.split)
        )
        async with env_deadline(settings.start_timeout, "loading the env", "start_timeout"):
            await asyncio.wrap_future(self._server.ready)
        try:
            return await super()._run_agent()
        except EnvTimeout:
            # This deadline has no time limit. It only interrupts the wait if the run is stopping.
            async with env_deadline(None, "the episode"):
                await self._server.close_if_hung(settings.timeout)
            raise
        except EnvFailed:
            # verifiers still scores an episode whose request was refused for a limit. The failure
            # therefore has another cause, and must not earn `failure_reward` as a refusal does.
            if self._responder.refusal in ("max_turns", "max_context"):
                self._responder.refusal = None
            raise

    def _start_agent(self, address: Address) -> Awaitable[Any]:
        return self._server.play(*address, self.task.split, self.task.seed)
