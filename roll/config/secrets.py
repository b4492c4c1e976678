"""Keeps keys and passwords out of files and logs."""

import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"((api|access|secret|private|license)[_-]?key|(?<!eos_)(?<!bos_)(?<!pad_)token|secret"
    r"|passw(or)?d|credentials?|authorization|auth)$",
    re.IGNORECASE,
)
# Well-known forms of keys, and the password in a URL.
_SECRET_FORM = r"\b(?:sk-|hf_)[\w-]{16,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=:)[^\s:/@]+(?=@[\w.-]+)"
_SHORTEST = 8  # a shorter value is hidden under its own key alone, as it may be a common word


class Redactor:
    """Hides the secrets of a config and of the environment, wherever they were copied."""

    def __init__(self, config: dict[str, Any]) -> None:
        secrets = {*_find(config), *_find(dict(os.environ))}
        long = sorted((s for s in secrets if len(s) >= _SHORTEST), key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, long), _SECRET_FORM]))

    def __call__(self, value: Any, key: Any = "") -> Any:
        """A copy of a text, or of nested dicts and lists, that is safe to write down."""
        if isinstance(value, dict):
            return {name: self(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, key) for item in value]
        if _is_secret(key, value):
            return HIDDEN
        return self._pattern.sub(HIDDEN, value) if isinstance(value, str) else value


def _is_secret(key: Any, value: Any) -> bool:
    return type(value) in (str, int) and bool(_SECRET_NAME.search(str(key)))


def _find(value: Any, key: Any = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _find(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find(item, key)
    elif _is_secret(key, value):
        yield str(value)
