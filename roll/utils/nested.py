"""Reads nested dicts, such as a config's values."""

from collections.abc import Iterator
from typing import Any


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value in nested dicts, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
