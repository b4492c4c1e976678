"""Gymnasium's and GEM's envs, played through the env protocol."""

import inspect
import logging
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Text

from roll.envs.generators import OwnGenerators
from roll.envs.grid import Replies, as_names
from roll.errors import ConfigError, suggest
from roll.seeds import derive_seed

Step = tuple[Any, float, bool, bool, dict[str, Any]]

_COLOURS = ("gray", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_INSTALL_GEM = (
    "In the project's folder, run: pip install '.[gem]' && "
    "pip install --no-deps --ignore-requires-python gem-llm==0.1.0"
)
# GEM 0.1 dropped these IDs, which configs still name. The settings are those of GEM 0.0.4.
_EARLIER_GAMES: dict[str, dict[str, int]] = {
    "game:FifteenPuzzle-v0": {"num_rows": 3, "max_turns": 20},
    "game:GuessTheNumber-v0": {"min_number": 1, "max_number": 20, "max_turns": 10},
    "game:Hangman-v0": {"word_length": 5, "max_turns": 15},
    "game:Mastermind-v0": {"code_length": 4, "num_numbers": 6, "max_turns": 20},
    "game:Minesweeper-v0": {"rows": 8, "cols": 8, "num_mines": 10, "max_turns": 100},
    "game:Sudoku-v0": {"clues": 50, "max_turns": 50, "scale": 9},
    "game:TowerofHanoi-v0": {"num_disks": 4, "max_turns": 20},
    "game:Wordle-v0": {"word_length": 5, "max_turns": 15},
}


class GymEnv:
    def __init__(
        self,
        id: str,
        /,
        action_names: list[str] | None = None,
        invalid_penalty: float = 0.1,
        instruction: str | None = None,
        **args: Any,
    ) -> None:
        if not isinstance(invalid_penalty, int | float):
            raise ConfigError("invalid_penalty is a number")
        self._id, self._penalty, self._instruction = id, float(invalid_penalty), instruction
        self._env = _make_gym(id, args)
        try:
            self._actions = _gym_actions(self._env.action_space, action_names)
            modes = {"ansi", "rgb_array"} & set(self._env.metadata.get("render_modes") or [])
            self._renders = args.get("render_mode") is not None
            if self._renders and args["render_mode"] not in modes:
                asked = str(args["render_mode"])
                raise ConfigError(f"render_mode can't be {asked}. {suggest(asked, modes)}")
        except ConfigError as error:
            self.close()
            raise ConfigError(f"gym:{id}: {error}") from None

    @classmethod
    def check(cls, id: str, args: dict[str, Any]) -> None:
        """Builds one, since only an object knows its action space."""
        env = cls(id, **args)
        try:
            if env._renders:  # drawing often needs a further package
                env.reset(0)
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"gym:{id}: {error}") from None
        finally:
            env.close()

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self._env.reset(seed=seed)
        self._env.action_space.seed(_action_seed(seed))
        self._shown = self._show(observation)
        task = info.get("env_instruction") or f"You are playing {self._id.rpartition(':')[2]}."
        usual = f"{task} {self._actions.explain()}"
        instruction = usual if self._instruction is None else self._instruction
        return self._shown, info | {"env_instruction": instruction}

    def step(self, action: str) -> Step:
        chosen = self._actions.read(action)
        if chosen is None:
            return self._shown, -self._penalty, False, False, {"metrics": {"action_is_valid": 0.0}}
        observation, reward, terminated, truncated, info = self._env.step(chosen)
        self._shown = self._show(observation)
        metrics = {"success": float(info["is_success"])} if "is_success" in info else {}
        metrics |= {"action_is_valid": 1.0, **info.get("metrics", {})}
        info = info | {"metrics": metrics}
        return self._shown, float(reward), bool(terminated), bool(truncated), info

    def sample_random_action(self) -> str:
        return self._actions.write(self._env.action_space.sample())

    def close(self) -> None:
        self._env.close()

    def _show(self, observation: Any) -> str | np.ndarray:
        shown: Any = self._env.render() if self._renders else observation
        if isinstance(shown, np.ndarray) and shown.dtype == np.uint8 and shown.shape[2:] == (3,):
            return shown.copy()  # the env may draw the next frame in the same array
        return _spell_colours(shown).strip("\n") if self._renders else _describe(shown, "\n")


class _Choices:
    """The actions of a Discrete space, by number or by name."""

    def __init__(self, space: Discrete, names: list[str] | None) -> None:
        self._numbers = range(int(space.start), int(space.start + space.n))
        if names is not None and not (isinstance(names, list | tuple) and len(names) == space.n):
            raise ConfigError(f"action_names is a list of {space.n} names")
        self._names = None if names is None else Replies(as_names("action_names", names))

    def read(self, reply: str) -> int | None:
        if self._names:
            index = self._names.read(reply)
            return None if index is None else self._numbers[index]
        found = set(re.findall(r"(?<!\w)-?\d+(?:\.\d+)?", reply))
        if len(found) != 1 or not re.fullmatch(r"-?\d{1,19}", text := found.pop()):
            return None
        return int(text) if int(text) in self._numbers else None

    def write(self, number: int) -> str:
        return self._names.write(number - self._numbers[0]) if self._names else str(number)

    def explain(self) -> str:
        if self._names:
            return self._names.explain()
        return f"Reply with one action: a number from {self._numbers[0]} to {self._numbers[-1]}."


class _Texts:
    """The actions of a Text space."""

    def __init__(self, space: Text) -> None:
        self._space = space

    def read(self, reply: str) -> str | None:
        return next((text for text in (reply.strip(), str(reply)) if text in self._space), None)

    def write(self, text: str) -> str:
        return text

    def explain(self) -> str:
        low, high, allowed = self._space.min_length, self._space.max_length, self._space.characters
        return f"Reply with {low} to {high} characters from {''.join(sorted(allowed))!r}."


def _gym_actions(space: gymnasium.Space, names: list[str] | None) -> Any:
    if isinstance(space, Discrete):
        return _Choices(space, names)
    if not isinstance(space, Text):
        raise ConfigError(
            f"its action space is a {type(space).__name__}, and a reply can be read only as a "
            "Discrete or a Text action. Wrap the env to give it one of those."
        )
    if names is not None:
        raise ConfigError("action_names needs a Discrete action space")
    return _Texts(space)


def _make_gym(id: str, args: dict[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(id, **args)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        name = id.rpartition(":")[2]
        raise ConfigError(
            f"Gymnasium has no env {name}. {suggest(name, gymnasium.registry)} "
            "If a module registers it, write gym:module:ID."
        ) from None
    except Exception as error:  # a bad argument can raise anything
        # Gymnasium appends the arguments, which may hold a secret.
        reason = str(error).partition(" was raised from")[0]
        raise ConfigError(f"Can't make gym:{id}: {type(error).__name__}: {reason}") from None


def _describe(value: Any, between_keys: str = ", ") -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if hasattr(value, "_asdict"):  # a graph
        value = value._asdict()
    if isinstance(value, Mapping):
        text = between_keys.join(f"{key}: {_describe(item)}" for key, item in value.items())
        return text if between_keys == "\n" else f"{{{text}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)


def _spell_colours(text: str) -> str:
    """Colour is all that marks the player in many renderings, so a red S becomes [red S]."""

    def spell(code: re.Match[str]) -> str:
        if code[1] in ("", "0"):
            return "]"
        colour = re.search(r"\b[34]([0-7])\b", code[1])
        return f"[{_COLOURS[int(colour[1])]} " if colour else "["

    return re.sub(r"\x1b\[([\d;]*)m", spell, text)


class GemEnv:
    def __init__(self, id: str, /, **args: Any) -> None:
        id, args = self.check(id, args)
        gem = import_module("gem")
        self._env = gem.make(id, **args)
        # GEM's own kinds of env differ in how they tell of a win and where they want the answer.
        self._kind = type(self._env).__module__.removeprefix("gem.envs.").partition(".")[0]
        boxed = self._kind in ("math_env", "math_visual_env", "reasoning_gym")
        self._boxed = boxed or args.get("extract_boxed")
        if self._kind == "qa_env":  # its step raises when the reply holds no answer
            extract = self._env.extractor
            self._env.extractor = lambda reply: extract(reply) or ""
        # Sampling must not use up the global generators, which also roll the game's dice.
        self._sampling = OwnGenerators()
        if type(self._env).sample_random_action is not gem.Env.sample_random_action:
            self.sample_random_action = lambda: self._sampling.run(self._env.sample_random_action)

    @staticmethod
    def check(id: str, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Builds nothing, since many download a dataset. Returns GEM's ID and all arguments."""
        registry = _import_gem("gem.envs.registration").ENV_REGISTRY
        if id not in registry and id in _EARLIER_GAMES:
            id, args = f"{id}-easy", _EARLIER_GAMES[id] | args
        if id not in registry:
            raise ConfigError(f"GEM has no env {id}. {suggest(id, [*registry, *_EARLIER_GAMES])}")
        cls = registry[id].entry_point
        if isinstance(cls, str):
            module, _, name = cls.partition(":")
            cls = getattr(_import_gem(module), name)
        known = inspect.signature(cls).parameters
        if "_" in known:  # GEM's `**_` would swallow a misspelt name
            for name in args.keys() - known.keys():
                hint = suggest(name, known.keys() - {"_"})
                raise ConfigError(f"gem:{id} takes no argument {name}. {hint}")
        return id, registry[id].kwargs | args

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if self._kind == "reasoning_gym" and seed is not None:
            self._env.idx = 0  # or its count of resets would change the task that a seed gives
        self._sampling.seed(_action_seed(seed))
        observation, info = self._env.reset(seed=seed)
        if self._kind == "game_env":  # the rules must outlast the first turn in a short window
            info = {"suffix": self._env.get_task_suffix(), **info}  # Mastermind leaves it out
            observation, info = "", info | {"env_instruction": observation.strip()}
        elif self._kind == "math_visual_env":
            observation = [*observation["images"], observation["problem"]]
        if self._boxed:
            info = info | {"env_instruction": "Put your final answer in \\boxed{}."}
        return _framed(observation, info), info

    def step(self, action: str) -> Step:
        observation, reward, terminated, truncated, info = self._env.step(str(action))
        success = info.get("correct")
        if self._kind == "game_env":  # the reward can't tell: a loss may earn more than a win
            success = observation.startswith("Congratulations")
        elif self._kind in ("reasoning_gym", "code_env"):
            success = reward >= 1
        if success is not None:
            info = info | {"metrics": {"success": float(success), **info.get("metrics", {})}}
        return _framed(observation, info), float(reward), bool(terminated), bool(truncated), info

    def close(self) -> None:
        # A math env's close needs the process pool that `use_mp: false` leaves out.
        if hasattr(self._env, "close") and getattr(self._env, "use_mp", True):
            self._env.close()


def _import_gem(module: str) -> Any:
    # Importing GEM would send every library's INFO lines to stderr, unless a handler is there.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(f"gem: envs need GEM ({error}). {_INSTALL_GEM}") from None
    finally:
        logging.root.removeHandler(guard)


def _framed(observation: Any, info: dict[str, Any]) -> Any:
    """GEM keeps the board and the question in the info."""
    if not isinstance(observation, str):
        return observation
    return "\n".join(filter(None, [info.get("prefix"), observation, info.get("suffix")]))


def _action_seed(seed: int | None) -> int:
    """Not the episode's seed, or the first random guess would be the hidden answer."""
    return derive_seed("actions", str(seed)) % 2**32
