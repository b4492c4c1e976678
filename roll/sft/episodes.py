"""Reads a run folder's episodes as demonstrations.

An episode file has the token ids of the model that played, but not the messages behind them. If
those ids don't suit the model to be trained, the recorded replies are played in the env again,
which builds this model's prompts as RL does.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from roll.config.schema import Config, EnvConfig
from roll.config.secrets import HIDDEN
from roll.debug.recorded_run import RecordedRun
from roll.envs.calls import as_action
from roll.envs.checks import check_envs
from roll.envs.runner import EnvRunner
from roll.errors import ConfigError
from roll.model.files import fetch_model
from roll.model.tokenizer import load_tokenizer
from roll.replies.reasoning import THINK_TAGS
from roll.rollout.runners import runner_class
from roll.sft.conversations import WrittenReply
from roll.sft.demonstrations import Demonstration, DemonstrationRenderer, as_turns
from roll.storage.episodes import batch_file, read_state
from roll.storage.formats import decode_episode, image_path
from roll.types import Episode, Ids, NoReply, Reply, Request, Split, Tools, Turn
from roll.utils.aio import outside_loop

log = logging.getLogger(__name__)
_REPLAYS_AT_ONCE = 32
_NO_LIMIT = 2**31  # a replay's max_context, so that a long episode ends and is counted as overlong
# An episode file lacks the env's tools. With any tool on offer, the parser finds the tagged calls.
_SOME_TOOL: Tools = [{"name": ""}]


class _Recorded(NamedTuple):
    where: str
    episode: Episode
    images: list[list[str]]  # the paths of each turn's images


class RunReader:
    """Yields the episodes of `sft.data` that are complete and that reach `sft.min_reward`."""

    def __init__(self, renderer: DemonstrationRenderer) -> None:
        self._renderer = renderer
        self._run = RecordedRun(str(renderer.config.sft.data))
        self._ids_fit = _renders_alike(self._run, renderer.config, renderer.model_dir)
        self._checked_envs: dict[str, EnvConfig] = {}
        self._counts = Counter[str]()
        self._first_difference = ""
        self._cut_replies = 0  # how many replies are trained without an end token

    def __iter__(self) -> Iterator[tuple[str, Demonstration]]:
        for split, step in self._batches():
            chosen = [*self._read(split, step)]
            unfit = [*filter(self._needs_replay, chosen)]
            played = dict(zip((e.where for e in unfit), self._replay_all(unfit), strict=True))
            for each in chosen:
                if episode := played.get(each.where, each.episode):
                    self._counts["taken"] += 1
                    self._cut_replies += sum(turn.finish == "length" for turn in episode.turns)
                    replies = (turn.reply_ids for turn in episode.turns)
                    yield each.where, as_turns(zip(episode.prompts(), replies, strict=True))
        self._report()

    def _batches(self) -> list[tuple[Split, int]]:
        batches = self._run.batches()
        if training := [batch for batch in batches if batch[0] == "train"]:
            return training
        if not batches:
            raise ConfigError("the run has no episodes")
        log.warning(
            "sft.data: %s has only evaluation episodes. Training on them inflates any evaluation "
            "on the same tasks. `roll rollout --train-steps N` plays training tasks.",
            self._run.files.url,
        )
        return batches

    def _read(self, split: Split, step: int) -> Iterator[_Recorded]:
        min_reward = self._renderer.config.sft.min_reward
        for number, line in enumerate(self._run.lines(split, step), 1):
            where = f"{batch_file(split, step)}, line {number}"
            if not line.strip():
                continue
            try:
                episode = decode_episode(stored := json.loads(line))
            except ValueError as error:
                raise ConfigError(f"{where} is not an episode: {error}") from None
            if episode.failed or not episode.turns:
                self._counts["failed or empty"] += 1
            elif min_reward is not None and stored["reward"] < min_reward:
                self._counts["below sft.min_reward"] += 1
            elif self._is_overlong(episode):
                self._counts["overlong"] += 1
            else:
                yield _Recorded(where, episode, [t.get("images", []) for t in stored["turns"]])

    def _is_overlong(self, episode: Episode) -> bool:
        """Whether the episode filled the context, or was cut off inside reasoning or a call.

        Other cut-off replies are kept, since a game may allow only 1 or 2 tokens on purpose.
        """
        return episode.end == "max_context" or any(
            turn.finish == "length" and self._is_unfinished(prompt, turn)
            for prompt, turn in zip(episode.prompts(), episode.turns, strict=True)
        )

    def _is_unfinished(self, prompt: Ids, turn: Turn) -> bool:
        if turn.malformed_calls or THINK_TAGS.split(turn.action, False, "length").is_open:
            return True
        content = turn.content
        if content is None:  # the reply is plain text, or the run folder has the old format 1
            if as_action(turn.action, _SOME_TOOL).malformed_calls:
                return True
            if not (self._ids_fit and turn.reply_ids):
                return False
            reply = Reply(ids=turn.reply_ids, logprobs=turn.logprobs, finish="length", version=0)
            content = self._renderer.renderer.read(prompt, reply, []).content
        return content != turn.action and not (content.strip() or turn.tool_calls)

    def _needs_replay(self, recorded: _Recorded) -> bool:
        """Whether the stored ids are missing, don't suit this model, or lack their images."""
        if not self._ids_fit or any(recorded.images):
            return True
        if self._run.config.sampler.has_weights:
            return False
        # A sampler without weights, such as `expert`, stores the ids of its plain text. These may
        # lack the header that the template gives a reply, or write a tool call differently.
        episode, write = recorded.episode, self._renderer.reply
        try:
            return any(
                write(prompt, _as_written(turn, _SOME_TOOL), recorded.where).ids != turn.reply_ids
                for prompt, turn in zip(episode.prompts(), episode.turns, strict=True)
            )
        except ConfigError:  # the template can't write a reply. The replay counts and reports that
            return True

    def _replay_all(self, episodes: list[_Recorded]) -> list[Episode | None]:
        if not episodes:
            return []
        if any(any(each.images) for each in episodes):
            self._renderer.allow_images()
        envs = {name: self._env(name) for name in {e.episode.task.slot.env for e in episodes}}
        configs = {name: self._replay_config(name, env) for name, env in envs.items()}

        async def replay_all() -> list[Episode | None]:
            limit = asyncio.Semaphore(
                min(e.max_concurrent or _REPLAYS_AT_ONCE for e in envs.values())
            )

            async def replay(recorded: _Recorded) -> Episode | None:
                async with limit:
                    return await self._replay(configs[recorded.episode.task.slot.env], recorded)

            return await asyncio.gather(*map(replay, episodes))

        with outside_loop(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(replay_all())

    def _replay_config(self, name: str, env: EnvConfig) -> Config:
        """Returns the run's config for one env. Long episodes are compacted to fit this model."""
        source, own_limit = self._run.config, self._renderer.config.rollout.max_context
        limit = _NO_LIMIT if env.on_full_context == "stop" else own_limit
        rollout = source.rollout.model_copy(update={"max_context": limit})
        return source.model_copy(update={"envs": {name: env}, "rollout": rollout})

    def _env(self, name: str) -> EnvConfig:
        """Returns the env's settings in the run that played it, once they have been checked."""
        if name not in self._checked_envs:
            env, own = self._run.config.envs[name], self._renderer.config.envs.get(name)
            if own and HIDDEN in str([env.args, env.eval_args]):  # a run saves no secrets
                env = env.model_copy(update={"args": own.args, "eval_args": own.eval_args})
            try:
                check_envs({name: env})
            except ConfigError as error:
                raise ConfigError(
                    f"building this model's prompts needs the env that was played: {error}"
                ) from None
            self._checked_envs[name] = env
        return self._checked_envs[name]

    async def _replay(self, config: Config, recorded: _Recorded) -> Episode | None:
        """Returns the episode with this model's ids, or None if the env doesn't repeat it."""
        task, turns = recorded.episode.task, recorded.episode.turns
        if task.split == "train":
            task = replace(task, state=read_state(self._run.files, task.step, task.id))
        remaining, renderer = iter(turns), self._renderer.renderer

        async def recorded_reply(request: Request) -> Reply | NoReply:
            if not (turn := next(remaining, None)):
                return NoReply("error", "the env asks for a turn beyond those recorded")
            if turn.summary != runner.is_summarising:
                return NoReply("max_context", "this model's context has no room for a summary")
            written = _as_written(turn, [] if turn.summary else runner.tools)
            reply = self._renderer.reply(request.prompt, written, recorded.where)
            if turn.finish == "length" and (ids := reply.ids[:-1]):  # it had no end token
                return replace(reply, ids=ids, logprobs=reply.logprobs[:-1], finish="length")
            return reply

        settings = config.envs[task.slot.env]
        env = EnvRunner(settings, config.seed, warn=lambda topic, message: None)
        runner = runner_class(settings)(config, renderer, env, task, recorded_reply)
        runner.recorded_summaries = {index for index, turn in enumerate(turns) if turn.summary}
        try:
            played = await runner.play()
        finally:
            await env.close()
        if played.end == "max_context":
            self._counts["overlong"] += 1
            return None
        seen = [(_env_text(turn), [*map(image_path, turn.images)]) for turn in played.turns]
        if seen == [(_env_text(t), paths) for t, paths in zip(turns, recorded.images, strict=True)]:
            return played
        self._counts["not repeated by their env"] += 1
        cause = played.error if len(seen) < len(turns) else None
        self._first_difference = self._first_difference or (
            f"The first that its env didn't repeat is {task.id} ({recorded.where}): "
            f"{cause or 'an observation differs, which `roll replay` can show'}"
        )
        return None

    def _report(self) -> None:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self._counts.items())
        summary = f"Its episodes: {counts}. {self._first_difference}".strip()
        if not self._counts["taken"]:
            raise ConfigError(f"there is no episode to train on. {summary}")
        if self._cut_replies:
            summary += (
                f" {self._cut_replies:,} replies were cut off by the token limit, and are trained "
                "without an end token."
            )
        is_notable = self._first_difference or self._counts["overlong"] or self._cut_replies
        level = logging.WARNING if is_notable else logging.INFO
        log.log(level, "sft.data is a run folder. %s", summary)


def _env_text(turn: Turn) -> str:
    """Returns what the env showed. A request for a summary isn't the env's, and varies."""
    return "" if turn.summary else turn.observation


def _as_written(turn: Turn, tools: Tools) -> WrittenReply:
    if turn.malformed_calls:  # malformed calls appear only in the reply's whole text
        return WrittenReply(turn.action, [], "", True)
    if turn.content is not None:
        return WrittenReply(turn.content, [*turn.tool_calls], turn.reasoning, True)
    action = as_action(turn.action, tools)  # a format 1 run folder has only the whole text
    if action.tool_calls and not action.malformed_calls:
        return WrittenReply(action.content, action.tool_calls, action.reasoning, True)
    return WrittenReply(turn.action, [*turn.tool_calls], turn.reasoning, True)


def _renders_alike(run: RecordedRun, config: Config, model_dir: str) -> bool:
    """Returns whether the run's model has the same tokenizer and chat template as this one."""
    source = run.config
    if source.sampler.backend == "openai":
        return False
    if source.model.template_args != config.model.template_args:
        return False
    try:
        source_dir = fetch_model(source.model.path, with_weights=False)
    except ConfigError:  # the model is gone
        return False

    def identity(folder: str) -> tuple[Any, ...]:
        tokenizer = load_tokenizer(folder)
        return tokenizer.get_vocab(), tokenizer.chat_template

    return source_dir == model_dir or identity(source_dir) == identity(model_dir)
