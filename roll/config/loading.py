"""Loads a YAML file, applies Hydra overrides, and validates the result as a Config."""

import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from roll.config.from_roll.convert import Converted, convert, is_roll_config
from roll.config.from_roll.earlier import as_earlier_release_read
from roll.config.messages import all_keys, explain
from roll.config.schema import AlgoConfig, Config, EnvConfig
from roll.config.secrets import Redactor
from roll.errors import ConfigError, suggest

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parents[1]
# A wheel has the shipped configs inside the package. A git clone has them next to the package.
SHIPPED_CONFIGS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
_EARLIER = SHIPPED_CONFIGS / "earlier"  # those that have changed since release df39102
# An override of these keys stays text, so that exp_name=1.10 doesn't become the number 1.1.
_TEXT_KEYS = ("exp_name", "output_dir", "model.path", "resume_from")
_MAX_VALUES = 1_000_000
_SUFFIXES = (".yaml", ".yml")
_RECURSION_MESSAGE = (
    "the config is nested too deeply, or contains itself. Look for an anchor (&name) or a ${...} "
    "that is used inside its own value, and for a `defaults:` list that leads back to this file."
)


def load_config(name_or_path: str | Path | dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Reads a config by its name or path, or from a dict. Raises ConfigError if it is unusable."""
    return load_with_settings(name_or_path, overrides, {})


def load_with_settings(
    name_or_path: str | Path | dict[str, Any], overrides: Sequence[str], settings: dict[str, Any]
) -> Config:
    """Loads a config as `load_config` does, and applies `settings` after the overrides.

    `settings` maps dotted keys to values, such as those of a sweep's trial.
    """
    file = None if isinstance(name_or_path, dict) else _find_file(Path(name_or_path).expanduser())
    parsed = [_parse_override(override) for override in overrides]
    group_choices = [
        override for override in parsed if file and _selects_config_group(override, file.parent)
    ]

    def finish(config: DictConfig) -> Config:
        with _as_config_errors(file):
            for override in parsed:
                if override not in group_choices:
                    _apply_override(override, config)
            for key, value in _escape(settings).items():
                OmegaConf.update(config, key, value)
            values = _resolve(config)
        return validate(values)

    with _as_config_errors(file):
        given = _compose(file, group_choices) if file else DictConfig(name_or_path)
        converted = convert(given) if is_roll_config(given) else None
    if not converted:
        config = finish(given)
        if file and (earlier_file := _file_in_earlier_release(file)):
            with suppress(ConfigError), _as_config_errors(file):
                config.origin.earlier = finish(_compose(earlier_file, group_choices, _EARLIER))
        return config
    log.warning(
        "This config is in the format of Alibaba's ROLL, so it is converted:\n  %s",
        "\n  ".join(converted.notes),
    )
    config = finish(DictConfig(_escape(converted.values)))
    with suppress(ConfigError), _as_config_errors(file):  # then no earlier run has this config
        earlier = convert(as_earlier_release_read(given)).values
        config.origin.earlier = finish(DictConfig(_escape(earlier)))
    return config


def convert_file(path: str) -> tuple[Converted, Config]:
    """Converts a config file of Alibaba's ROLL. Returns the conversion and its validated Config."""
    with _as_config_errors(file := _find_file(Path(path).expanduser())):
        if not is_roll_config(config := _compose(file, [])):
            raise ConfigError("the file has no train_env_manager, so it isn't a ROLL config")
        converted = convert(config)
    return converted, validate(converted.values)


@contextmanager
def _as_config_errors(file: Path | None) -> Iterator[None]:
    """Turns any error in reading a config into a ConfigError that names the file."""
    setup_globals()  # registers ${now:...}; Hydra does that for a file, but never sees a dict
    try:
        yield
    except RecursionError:
        raise ConfigError(f"{file or 'config'}: {_RECURSION_MESSAGE}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = str(error).strip() or type(error).__name__
        if "maximum recursion depth" in cause:  # a RecursionError that OmegaConf has wrapped
            cause = _RECURSION_MESSAGE
        if isinstance(error, UnicodeDecodeError):
            cause = "the file is not UTF-8; save it as UTF-8"
        raise ConfigError(Redactor({})(f"{file or 'config'}: {cause}")) from None


def validate(values: dict[str, Any]) -> Config:
    """Returns the Config for these values, or raises a ConfigError with the secrets hidden."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise ConfigError(Redactor(values)(explain(error))) from None


def as_yaml(values: dict[str, Any]) -> str:
    """Returns YAML text that loads back to the same values."""
    return OmegaConf.to_yaml(_escape(values))


def _escape(value: Any) -> Any:
    """Keeps a literal ${ from being resolved when the saved config is loaded."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _find_file(name: Path) -> Path:
    """Returns the config file, from the current folder, ./configs or the shipped configs."""
    has_suffix = name.suffix.lower() in _SUFFIXES
    file = name if has_suffix else Path(f"{name}.yaml")
    candidates = [folder / file for folder in (Path.cwd(), Path.cwd() / "configs", SHIPPED_CONFIGS)]
    other_suffixes = (
        []
        if has_suffix
        else [
            path
            for candidate in candidates
            for path in sorted(candidate.parent.glob("*"))
            if path.stem == file.stem and path.suffix.lower() in _SUFFIXES
        ]
    )
    for candidate in candidates + other_suffixes:
        if candidate.is_file():
            return candidate
    folders = dict.fromkeys(candidate.parent for candidate in candidates)
    known = {path.name for folder in folders for path in folder.glob("*.y*ml")}
    hint = suggest(file.name, known) if known else ""
    raise ConfigError(f"There is no {file.name} in {' or '.join(map(str, folders))}. {hint}")


def _parse_override(text: str) -> Override:
    key = re.split(r"[=:\s]", text)[0]  # the value may be a secret, so messages leave it out
    try:
        override = OverridesParser.create().parse_override(text)
    except (HydraException, RecursionError):
        override = None
    if override is None or override.is_sweep_override():
        raise ConfigError(
            f"Can't read the override of {key}. Write KEY=VALUE or ~KEY, and quote a value "
            f"twice if it holds commas, brackets or braces: \"{key}='a, b'\""
        )
    return override


def _selects_config_group(override: Override, folder: Path) -> bool:
    """Whether the override picks from a Hydra config group, as envs=lake picks envs/lake.yaml."""
    group = folder / override.key_or_group
    return any(group.glob("*.yaml")) and isinstance(override.value(), str | list)


def _is_among_shipped(file: Path) -> bool:
    return file.parent.resolve() == SHIPPED_CONFIGS.resolve()


def _file_in_earlier_release(file: Path) -> Path | None:
    """Returns the file to load for release df39102's values, or None if they can't differ."""
    if _is_among_shipped(file) and (_EARLIER / file.name).exists():
        return _EARLIER / file.name
    return file if b"defaults" in file.read_bytes() else None


def _compose(file: Path, group_choices: list[Override], *search_first: Path) -> DictConfig:
    """Loads the file with Hydra, which merges in its `defaults:` list and config groups."""
    _check_size(file)
    overrides = [str(choice.input_line) for choice in group_choices]
    with ExitStack() as stack:
        folders = [*search_first, SHIPPED_CONFIGS]
        # Hydra reads only .yaml files, and searches the file's own folder before any other.
        hides_others = bool(search_first) and _is_among_shipped(file)
        if file.suffix != ".yaml" or hides_others:
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"{file.name}.yaml")
            link.symlink_to(file)
            folders, file = folders if hides_others else [file.parent, *folders], link
        urls = json.dumps([f"file://{folder}" for folder in folders], ensure_ascii=False)
        # The caller may be a Hydra app itself, and Hydra allows one instance at a time.
        outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        stack.callback(lambda: setattr(GlobalHydra.instance(), "hydra", outer))
        stack.enter_context(hydra.initialize_config_dir(str(file.parent), version_base="1.3"))
        stack.enter_context(warnings.catch_warnings())
        # Without _self_ in `defaults:`, Hydra warns and lets the file's own values win, as wanted.
        warnings.filterwarnings("ignore", message=".*_self_")
        config = hydra.compose(file.name, [*overrides, f"hydra.searchpath={urls}"])
    # The schema decides which keys exist, so an override may add a key without Hydra's + prefix.
    OmegaConf.set_struct(config, False)
    return config


def _check_size(file: Path) -> None:
    """Raises ConfigError if the file's YAML aliases expand to too many values.

    OmegaConf copies an anchor's value for each alias, so a short file can expand to billions.
    """

    @cache
    def size(node: yaml.Node | None) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(value) for _, value in node.value)
        return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

    with file.open(encoding="utf-8") as stream:
        if (count := size(yaml.compose(stream, yaml.SafeLoader))) > _MAX_VALUES:
            raise ConfigError(
                f"the file expands to {count:,} values, and the limit is {_MAX_VALUES:,}"
            )


def _apply_override(override: Override, config: DictConfig) -> None:
    key = override.key_or_group
    if not override.is_delete():
        value: Any = override.value()
        if key in _TEXT_KEYS and isinstance(value, int | float):
            value = str(override.input_line).partition("=")[2]
        OmegaConf.update(config, key, value)
        return
    parent, _, name = key.rpartition(".")
    section = OmegaConf.select(config, parent)
    if isinstance(section, DictConfig) and name in section.keys():  # noqa: SIM118
        del section[name]
    elif tuple(key.split(".")) not in all_keys():  # a valid key that is unset needs no removal
        known = section if parent and isinstance(section, DictConfig) else Config.model_fields
        raise ConfigError(f"~{key} names no key to remove. {suggest(name, map(str, known))}")


def _resolve(config: DictConfig) -> dict[str, Any]:
    """Resolves every ${...}, and returns only the keys that the user set.

    Defaults are left out, because resuming a run needs to know which keys were set.
    """
    given: Any = OmegaConf.to_container(config)
    defaults = _defaults(Config, given)  # a ${...} may refer to a key that is left at its default
    given.setdefault("output_dir", defaults["output_dir"])  # this default has a ${...} to resolve
    if isinstance(given.get("algo"), dict):
        defaults["algo"] |= AlgoConfig.with_estimator_defaults(given["algo"])
    if isinstance(given.get("envs"), dict):
        defaults["envs"] = {name: _defaults(EnvConfig, {}) for name in given["envs"]}
    merged = OmegaConf.create(_overlay(defaults, given))
    return _keep_given_keys(
        given, OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    )


def _keep_given_keys(given: Any, values: Any) -> Any:
    """Returns `values` with only the keys that `given` also has, at every depth."""
    if not (isinstance(given, dict) and isinstance(values, dict)):
        return values
    return {
        key: _keep_given_keys(given[key], value) for key, value in values.items() if key in given
    }


def _defaults(section: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Returns a section's default values, including those of each subsection that `given` has.

    Such a subsection is included even if it is required, or is `null` by default.
    """
    optional = [name for name, field in section.model_fields.items() if not field.is_required()]
    defaults = section.model_construct().model_dump(include=set(optional))
    for name in section.model_fields:
        if (inner := section.nested_section(name)) and isinstance(given.get(name), dict):
            defaults[name] = _defaults(inner, given[name])
    return defaults


def _overlay(defaults: Any, given: Any) -> Any:
    """Returns `defaults` with `given` merged over it, at every depth.

    Unlike OmegaConf.merge, this keeps a value of the wrong type, for the schema to report.
    """
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _overlay(defaults.get(key), value) for key, value in given.items()}
