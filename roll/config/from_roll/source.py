"""A ROLL file as it is read. It remembers which keys were used, so that none goes unmentioned."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError
from pydantic import ConfigDict, TypeAdapter, ValidationError

from roll.errors import ConfigError

_AS_MEANT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Source:
    """One section. Values resolve only when read: those that nothing uses may well not."""

    node: DictConfig
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    changes: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)  # with the reason

    def __getitem__(self, name: str) -> "Source":
        """The section below, which is empty if the file lacks it."""
        node = self.node.get(name)
        if not isinstance(node, DictConfig | None):
            raise ConfigError(f"{self.prefix}{name} needs `key: value` pairs under it")
        if not node:
            self.used.add(self.prefix + name)
        return replace(self, node=node or DictConfig({}), prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.node.get(name) is not None

    def names(self) -> list[str]:
        return [str(name) for name in self.node]

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        self.used.add(self.prefix + name)
        try:
            if (value := self.node.get(name)) is None:
                return default
            if isinstance(value, Container):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return TypeAdapter(kind, config=_AS_MEANT).validate_python(value)
        except InterpolationResolutionError as error:
            raise ConfigError(f"{self.prefix}{name}: {str(error).splitlines()[0]}") from None
        except ValidationError as error:
            raise ConfigError(f"{self.prefix}{name}: {error.errors()[0]['msg']}") from None

    def secret(self, name: str) -> Any:
        """A key's variable may be set only on the machine that runs the job."""
        if OmegaConf.select(self.node, name, throw_on_resolution_failure=False) is None:
            self.ignore(name, "it has no value here")
            return None
        return self.get(name, str)

    def choose(self, name: str, ours: dict[str, Any], default: str) -> Any:
        """What we have for the file's choice."""
        if (theirs := self.get(name, str, default)).lower() not in ours:
            self.refuse(name, f"we lack {theirs}, and have {', '.join(ours)}")
        return ours.get(theirs.lower(), ours[default])

    def change(self, name: str, how: str) -> None:
        self.changes.append(f"{self.prefix}{name}: {how}")

    def ignore(self, name: str, why: str) -> None:
        if name in self.names():
            self.ignored[self.prefix + name] = why

    def refuse(self, name: str, why: str) -> None:
        self.refusals.append(f"{self.prefix}{name}: {why}")

    def unread(self) -> Iterator[str]:
        """The keys that were neither used nor ignored, as whole paths."""
        for name, key in zip(self.node, self.names(), strict=True):
            if (path := self.prefix + key) in self.used or path in self.ignored:
                continue
            entered = any(each.startswith(f"{path}.") for each in (*self.used, *self.ignored))
            # Not through a ${...}, nor into one of the user's presets.
            nested = self.prefix and isinstance(self.node._get_node(name), DictConfig)
            if entered or (nested and not OmegaConf.is_interpolation(self.node, key)):
                yield from self[key].unread()
            else:
                yield path


def given(**values: Any) -> dict[str, Any]:
    """Leaves the rest at our defaults."""
    return {key: value for key, value in values.items() if value not in (None, {}, [])}
