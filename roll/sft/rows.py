"""Reads the rows of a JSON file, a Parquet file or a dataset one by one, in little memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from roll.config.sft import SFTConfig
from roll.envs.qa.arrow_tables import may_be_hub_name, open_dataset, open_parquet
from roll.errors import ConfigError

Row = tuple[str, Any]  # where the row is, such as "line 3", and its value

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHARACTERS_AT_ONCE = 2**20
# What may stand between two rows: JSON Lines, an array and indented objects are all read alike.
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,\[\]]*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_rows(config: SFTConfig) -> Iterator[Row]:
    """Yields the rows of `sft.data`. Raises ConfigError if they can't be read.

    Arrow's nulls are dropped, or a tool call would be trained with every other tool's arguments.
    """
    path = Path(str(config.data)).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() or (suffix not in (*_JSON_SUFFIXES, ".parquet") and not path.exists()):
        yield from _dataset_rows(str(path), config)
        return
    if config.subset or config.split:
        raise ConfigError("sft.subset and sft.split are for a dataset, and this is a file")
    try:
        if suffix == ".parquet":
            with open_parquet(path) as table:
                yield from table.rows(drop_nulls=True)
        elif suffix in _JSON_SUFFIXES:
            with path.open(encoding="utf-8", errors="surrogateescape") as file:
                yield from _json_rows(file)
        else:
            raise ConfigError(
                f"the file's name must end in {', '.join(_JSON_SUFFIXES)} or .parquet"
            )
    except OSError as error:
        raise ConfigError(error.strerror or str(error)) from None


def _json_rows(file: TextIO) -> Iterator[Row]:
    decoder, text, end, line = json.JSONDecoder(), "", 0, 1
    open_brackets = 0
    while True:
        start = _BETWEEN_ROWS.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        open_brackets += text.count("[", end, start) - text.count("]", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            # An error on the text's last line may only mean that the row hasn't been read whole.
            is_broken = "\n" in text[getattr(error, "pos", start) :]
            more = "" if is_broken else file.read(max(_CHARACTERS_AT_ONCE, len(text) - start))
            text, end = text[start:] + more, 0
            if bad := _UNDECODED_BYTE.search(text):
                line += text.count("\n", 0, bad.start())
                raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
            if not text and open_brackets > 0:
                raise ConfigError(f"line {line}: the file ends before its closing ]") from None
            if not text:
                return
            if not more:
                cause = getattr(error, "msg", "It is nested too deeply").removesuffix(" at")
                raise ConfigError(f"line {line}: the JSON is broken: {cause}") from None
            continue
        yield f"line {line}", value
        line += text.count("\n", start, end)


def _dataset_rows(path: str, config: SFTConfig) -> Iterator[Row]:
    if not Path(path).is_dir() and not may_be_hub_name(path):
        raise ConfigError("No such file or directory")
    table = open_dataset(path, config.subset, config.split, "this folder has no run's config.yaml")
    return table.rows(drop_nulls=True)
