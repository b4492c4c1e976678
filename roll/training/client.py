"""The driver's side of the trainer: one object for all ranks."""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from roll.cluster.client import Result
from roll.cluster.group import WorkerGroup
from roll.config.schema import Config
from roll.training.critic_plan import CriticBatch, CriticPlan, mean_targets, plan_values
from roll.training.partition import RankBatch, plan_update, split_batch
from roll.types import Bucket, Episode, FileChunk, Ids, Metrics, Sample
from roll.utils.aio import gather_or_cancel

if TYPE_CHECKING:
    from roll.training.worker import TrainerWorker

Share = TypeVar("Share")
FitShare = tuple[CriticBatch, list[tuple[float, int]]]  # see `Critic.fit`
RunOn = Callable[[Callable[..., Any], list[Episode]], Awaitable[Any]]  # see `StoreClient.run_on`


@dataclass(kw_only=True)
class TrainerClient(WorkerGroup["TrainerWorker"]):
    """Sends each rank its share of the data. Weights leave rank 0 by reference."""

    config: Config
    _shares_prefixes: bool | None = None

    async def update(
        self, episodes: list[Episode], step: int, probes: Sequence[Ids], run_on: RunOn
    ) -> Metrics:
        """Trains on the episodes for `algo.epochs` epochs, and returns the update's metrics."""
        algo, seed, ranks = self.config.algo, self.config.seed, len(self.workers)
        shares = await self.shares_prefixes()
        plan = partial(plan_update, algo=algo, seed=seed, step=step, ranks=ranks, shares=shares)
        planned, firsts = await run_on(plan, episodes)
        batches = [
            replace(each, episodes=_holders(episodes, firsts, each.token_numbers))
            for each in planned
        ]
        return await self._scatter(batches, lambda rank, batch: rank.update(batch, step, probes))

    async def supervised_update(self, samples: list[Sample], step: int) -> Metrics:
        """Takes one optimiser step on `supervised_loss`, and returns the update's metrics."""
        batches = await self._split(samples, [list(range(len(samples)))], supervised=True)
        return await self._scatter(batches, lambda rank, own: rank.supervised_update(own, step))

    async def supervised_loss(self, samples: list[Sample]) -> float:
        """Returns the mean negative log-likelihood of the masked tokens, at temperature 1."""
        batches = await self._split(samples, [list(range(len(samples)))], supervised=True)
        return await self._scatter(batches, lambda rank, own: rank.supervised_loss(own))

    async def values(
        self, episodes: list[Episode], weights: Sequence[float], run_on: RunOn
    ) -> list[list[float]]:
        """Returns the critic's values of each episode's prompts, and of any `next_prompt`.

        `weights` are those of a `least_squares` critic.
        """
        plan, batches = await self._plan_values(episodes, run_on)
        by_rank = await self._call_each(batches, lambda rank, own: rank.critic.values(own, weights))
        values = [*chain(*by_rank)]
        return [[values[number] for number in numbers] for numbers in plan.value_numbers]

    async def plan_fit(self, episodes: list[Episode], run_on: RunOn) -> list[FitShare]:
        """Returns each rank's prompts and their value targets, for `fit_critic`."""
        plan, batches = await self._plan_values(episodes, run_on)
        return list(zip(batches, mean_targets(plan, episodes), strict=True))

    async def fit_critic(self, shares: list[FitShare], weights: Sequence[float]) -> list[float]:
        """Returns the weights of a `least_squares` critic, fitted to the value targets."""
        return await self._scatter(
            shares, lambda rank, own: rank.critic.fit(own[0], weights, own[1])
        )

    async def try_update(self, samples: list[Sample]) -> float:
        """Computes the samples' gradient without applying it, and returns its norm."""
        batches = await self._split(samples, [list(range(len(samples)))])
        return await self._scatter(batches, lambda rank, batch: rank.try_update(batch))

    async def compare_logprobs(self, samples: list[Sample]) -> dict[str, tuple[float, float]]:
        """See `TrainerWorker.compare_logprobs`."""
        batches = await self._split(samples, [list(range(len(samples)))])
        return await self._scatter(batches, lambda rank, own: rank.compare_logprobs(own, samples))

    async def shares_prefixes(self) -> bool:
        if self._shares_prefixes is None:
            self._shares_prefixes = await self.workers[0].call(lambda rank: rank.shares_prefixes())
        return self._shares_prefixes

    async def last_step_applied(self) -> int:
        """Returns the last step that has changed any rank's weights, even in part."""
        return max(await self.call_all(lambda rank: rank.last_step_applied()))

    async def loss_error(self) -> str:
        """See `TrainerWorker.loss_error`. All ranks know the same error."""
        return await self.workers[0].call(lambda rank: rank.loss_error())

    async def stream_weights(self, receive: Callable[[Bucket], Awaitable[None]]) -> None:
        """Calls `receive` with a reference to each bucket of the current weights."""
        count = await self.workers[0].call(lambda rank: rank.sender.count_buckets())
        await self._stream(count, lambda rank, index: rank.sender.bucket(index), receive)

    async def end_training(self) -> None:
        await self.call_all(lambda rank: rank.end_training())

    async def begin_export(self) -> None:
        await self.call_all(lambda rank: rank.begin_export())

    async def next_export_chunk(self) -> FileChunk | None:
        """Returns a reference to the exported model's next chunk, which is None at the end."""
        return await self.workers[0].call_ref(lambda rank: rank.next_export_chunk())

    async def _split(
        self, samples: list[Sample], minibatches: list[list[int]], supervised: bool = False
    ) -> list[RankBatch]:
        ranks, uses_reference = len(self.workers), bool(self.config.algo.kl_coef) and not supervised
        share_prefixes = await self.shares_prefixes()
        return split_batch(samples, minibatches, ranks, share_prefixes, uses_reference)

    async def _plan_values(
        self, episodes: list[Episode], run_on: RunOn
    ) -> tuple[CriticPlan, list[CriticBatch]]:
        ranks, shares = len(self.workers), await self.shares_prefixes()
        plan = await run_on(partial(plan_values, ranks=ranks, share_prefixes=shares), episodes)
        firsts = plan.first_sequences
        return plan, [
            CriticBatch(prompts=own, episodes=_holders(episodes, firsts, (p.sequence for p in own)))
            for own in plan.shares
        ]

    async def _call_each(
        self, shares: list[Share], call: Callable[["TrainerWorker", Share], Result]
    ) -> list[Result]:
        """Calls each rank with its own share of the data."""

        async def call_rank(rank: int) -> Result:
            return await self.workers[rank].call(lambda worker: call(worker, shares[rank]))

        return await gather_or_cancel(*map(call_rank, range(len(self.workers))))

    async def _scatter(
        self, shares: list[Share], call: Callable[["TrainerWorker", Share], Result]
    ) -> Result:
        """Does `_call_each` for a call to which all ranks return the same, and keeps one result."""
        return (await self._call_each(shares, call))[0]

    async def _stream(
        self,
        count: int,
        gather: Callable[["TrainerWorker", int], Result],
        receive: Callable[[Result], Awaitable[None]],
    ) -> None:
        """For each index below `count`, all ranks join `gather`; `receive` gets rank 0's result."""
        first, *others = self.workers

        async def pass_on(index: int) -> None:
            reference = await first.call_ref(lambda rank: gather(rank, index))
            joining = [other.call(lambda rank: gather(rank, index)) for other in others]
            await gather_or_cancel(*joining, receive(reference))

        for index in range(count):
            await pass_on(index)


def _holders(
    episodes: list[Episode], firsts: list[int], indices: Iterable[int]
) -> dict[int, Episode]:
    """Returns the episodes with the sequences at `indices`, by their first sequence's index."""
    numbers = sorted({bisect_right(firsts, index) - 1 for index in indices})
    return {firsts[number]: episodes[number] for number in numbers}
