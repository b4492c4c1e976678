"""Plays an episode in which the user's agent runs the loop and calls our chat endpoint."""

import asyncio
import traceback
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from roll.envs.protocol import read_agent_result
from roll.envs.registry import env_args, find_agent, step_argument
from roll.envs.runner import env_deadline
from roll.errors import EnvTimeout, ProtocolError, summary_of
from roll.monitor.tracing import tracer
from roll.rollout.agents.blame import has_outage_beside_refusal, is_caused_by_reply
from roll.rollout.agents.client import run_agent
from roll.rollout.agents.endpoint import Address, endpoint
from roll.rollout.agents.request import ChatChoice, ChatRequest
from roll.rollout.agents.responder import Responder
from roll.rollout.episode import EpisodeRunner
from roll.types import End
from roll.utils.aio import drive
from roll.utils.blocking import run_interruptibly
from roll.utils.deadlines import Deadline


class AgentRunner(EpisodeRunner):
    """Records each reply to the agent as a turn. The last turn gets the agent's reward."""

    async def _loop(self) -> End:
        self._responder = Responder(self)
        self._open_calls = 0  # chat calls that are waiting for the sampler
        self._changed = asyncio.Event()  # set when a call starts or ends, or the agent ends
        try:
            returned = await self._run_agent()
        except (EnvTimeout, BdbQuit):
            raise
        except Exception as error:
            if self._responder.refusal in ("error", "timeout"):  # the chat server failed
                return self._responder.refusal
            # Frameworks raise their own exceptions when the endpoint refuses a request. After a
            # refusal, any exception but an outage is therefore taken to be caused by the refusal.
            is_refusal = self._responder.refusal and not has_outage_beside_refusal(error)
            if not (is_refusal or self._blame_model(error)):
                raise
            returned, has_raised = self.env_config.failure_reward or 0.0, True
        else:
            has_raised = False
        outcome = self.env.checked(read_agent_result(returned))
        if self.turns:
            self._reward_last_turn(outcome)
        elif not self._responder.refusal:
            raise ProtocolError("the agent returned without a reply from the client it was given")
        self.metrics.append({"agent_raised": float(has_raised)})
        return self._responder.refusal or "terminated"

    async def _run_agent(self) -> Any:
        """Returns what the agent's function returns, and sets `self.turns` even if it raises."""
        settings, task = self.env_config, self.task
        async with (
            self.env.concurrency_limit,
            endpoint(self._respond, settings.max_observation) as address,
        ):
            job = self._start_agent(address)
            try:
                with tracer.span("env", call="agent", episode=task.id):
                    return await self._await_with_timeout(
                        asyncio.create_task(self._interruptibly(job))
                    )
            finally:
                self.turns = self._responder.turns()

    def _start_agent(self, address: Address) -> Awaitable[Any]:
        """Returns the job that plays this episode against the endpoint at `address`."""
        settings, task = self.env_config, self.task
        function, args = find_agent(settings.type), env_args(settings, task.split)
        args = step_argument(function, task.step) | args
        return run_agent(function, address, task.seed, args, settings.isolation == "inline")

    def _blame_model(self, error: Exception) -> bool:
        """Returns whether the model's reply caused the agent's exception, and records it if so.

        A bug in the agent can look the same, so each type of exception gets one warning.
        """
        reward = self.env_config.failure_reward
        if reward is None or not self.turns or not is_caused_by_reply(error):
            return False
        self.final_observation = self._sanitise_error(f"The agent raised {summary_of(error)}")
        self.env.warn(
            type(error).__name__,
            f"The agent of envs.{self.task.slot.env} raised after a reply, so {self.task.id} earns "
            f"its failure_reward, {reward:g}. If the cause is a bug and not the reply, fix it. The "
            f"metric agent_raised counts such episodes.\n{traceback.format_exc()}",
        )
        return True

    async def _respond(self, request: ChatRequest) -> list[ChatChoice]:
        self._open_calls += 1
        self._changed.set()
        try:
            return await self._responder.respond(request)
        finally:
            self._open_calls -= 1
            self._changed.set()

    def _deadline(self) -> Deadline:
        return env_deadline(self.env_config.timeout, "the agent's work between two calls")

    async def _interruptibly(self, agent: Awaitable[Any]) -> Any:
        """Awaits the agent, interrupting any of its code that blocks past the env's timeout.

        An inline agent that blocks also blocks the event loop, so `_await_with_timeout` can't act.
        """

        def run(function: Callable[..., Any], argument: Any) -> Any:
            with self._deadline():
                return run_interruptibly(function, argument)

        return await drive(agent, run)

    async def _await_with_timeout(self, agent: asyncio.Task[Any]) -> Any:
        """Returns the agent's result. The env's timeout runs only while no chat call is open."""
        agent.add_done_callback(lambda _: self._changed.set())
        try:
            while not agent.done():
                self._changed.clear()
                async with nullcontext() if self._open_calls else self._deadline():
                    await self._changed.wait()
            return agent.result()
        finally:
            agent.cancel()
