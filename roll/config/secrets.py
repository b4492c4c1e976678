"""Keeps keys and passwords out of files and logs."""

import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(api|access|secret|private|license)[_-]?key|passw(or)?d|credential|authorization", re.I
)
# These also name harmless things (stop_token, answer_key), so the value must look like a key.
_DOUBTFUL_NAME = re.compile(r"(key|token|secret|auth|pass)s?$", re.I)
_KEY_LIKE = re.compile(r"(?=.*\d)[^\s<>]{8,}|[^\s<>]{13,}")
_SECRET_FORMS = [
    r"\b(?:sk-[\w-]{16,}|(?:hf|gh[pousr])_[A-Za-z0-9]{30,})",
    r"(?<=Bearer )[\w.~+/=-]{8,}",
    r"(?<=://)[^\s/]+(?=@)",  # a URL's user and password
    r"(?:(?<=key=)|(?<=token=))[\w.~+/%-]{8,}",  # its query
]
_SHORTEST = 8  # a shorter value is hidden under its own key alone, as it may be a common word


class Redactor:
    """Hides the secrets of a config and of the environment, wherever they were copied."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.in_config = set(_find(config, ""))
        secrets = {*self.in_config, *_find(dict(os.environ), "")}
        long = sorted((s for s in secrets if len(s) >= _SHORTEST), key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, long), *_SECRET_FORMS]))

    def __call__(self, value: Any, key: str = "") -> Any:
        """A copy of a text, or of nested dicts and lists, that is safe to write down."""
        if isinstance(value, dict):
            return {name: self(item, _inherit(key, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, key) for item in value]
        if _is_secret(key, value):
            return HIDDEN
        return self._pattern.sub(HIDDEN, value) if isinstance(value, str) else value


def without_hidden(values: dict[str, Any], prefix: str = "") -> tuple[dict[str, Any], list[str]]:
    """Takes the secrets' keys out of a redacted config, so that it can be run. Also lists them."""
    kept, gone = {}, []
    for name, value in values.items():
        if isinstance(value, dict):
            kept[name], inner = without_hidden(value, f"{prefix}{name}.")
            gone += inner
        elif HIDDEN in str(value):
            gone.append(f"{prefix}{name}")
        else:
            kept[name] = value
    return kept, gone


def _inherit(parent: str, name: Any) -> str:
    """Everything under `credentials` is secret, but an env may well be called `password`."""
    if parent == "envs":
        return ""
    return parent if _SECRET_NAME.search(parent) else str(name)


def _is_secret(key: str, value: Any) -> bool:
    if type(value) not in (str, int) or (type(value) is int and key.endswith("tokens")):
        return False
    doubtful = _DOUBTFUL_NAME.search(key) and _KEY_LIKE.fullmatch(str(value))
    return bool(doubtful or _SECRET_NAME.search(key))


def _find(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _find(item, _inherit(key, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find(item, key)
    elif _is_secret(key, value):
        yield str(value)
