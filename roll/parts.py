"""Builds each part of a run in its place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roll.cluster.handles import Handle, together
from roll.cluster.meeting import Rank
from roll.cluster.places import find_places
from roll.config.schema import Config

_SAMPLERS = {
    "torch": "roll.samplers.torch_sampler:TorchSampler",
    "vllm": "roll.samplers.vllm_sampler:VllmSampler",
}


@dataclass(frozen=True, kw_only=True)
class Parts:
    trainers: list[Handle]
    samplers: list[Handle]
    env_workers: list[Handle]
    store: Handle


async def start_parts(
    config: Config, model_dir: str, folder: Path, variables: dict[str, str]
) -> Parts:
    places = await find_places(config, variables)
    trainers, samplers, envs = places["trainer"], places["sampler"], places["env"]
    [store] = places["store"]

    async def build(handle: Handle, part: str, *args: Any, weights: bool = True) -> None:
        found = model_dir
        if not handle.beside_driver:
            found = await handle.apply("roll.model.files:fetch_model", config.model.path, weights)
        await handle.build(part, config, found, *args)

    async def build_trainer() -> None:
        meeting = None
        if len(trainers) > 1:
            meeting = await trainers[0].apply("roll.cluster.meeting:listen", trainers[0].node)
        ranks = {h: Rank(index=i, node=h.node, meeting=meeting) for i, h in enumerate(trainers)}
        await together(*(build(h, "roll.training.trainer:Trainer", r) for h, r in ranks.items()))

    async def build_samplers() -> None:
        await together(*(build(each, _SAMPLERS[config.sampler.backend]) for each in samplers))

    async def build_in_turn() -> None:
        await build_trainer()
        await build_samplers()  # vLLM measures the free memory, which must hold still meanwhile

    await together(
        *([build_in_turn()] if config.takes_turns else [build_trainer(), build_samplers()]),
        *(build(each, "roll.rollout.env_worker:EnvWorker", weights=False) for each in envs),
        store.build("roll.run.store:EpisodeStore", folder),
    )
    return Parts(trainers=trainers, samplers=samplers, env_workers=envs, store=store)
