"""Reads the rows of a JSON file, a Parquet file or a dataset one by one, in little memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roll.config.sft import SFTConfig
from roll.envs.qa.arrow_tables import may_be_hub_name, open_dataset, open_parquet
from roll.envs.qa.text_files import JSON_SUFFIXES, json_rows, open_text
from roll.errors import ConfigError

Row = tuple[str, Any]  # where the row is, such as "line 3", and its value


def read_rows(config: SFTConfig) -> Iterator[Row]:
    """Yields the rows of `sft.data`. Raises ConfigError if they can't be read.

    Arrow's nulls are dropped, or a tool call would be trained with every other tool's arguments.
    """
    path = Path(str(config.data)).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() or (suffix not in (*JSON_SUFFIXES, ".parquet") and not path.exists()):
        yield from _dataset_rows(str(path), config)
        return
    if config.subset or config.split:
        raise ConfigError("sft.subset and sft.split are for a dataset, and this is a file")
    try:
        if suffix == ".parquet":
            with open_parquet(path) as table:
                yield from table.rows(drop_nulls=True)
        elif suffix in JSON_SUFFIXES:
            with open_text(path) as stream:
                yield from json_rows(stream)
        else:
            raise ConfigError(f"the file's name must end in {', '.join(JSON_SUFFIXES)} or .parquet")
    except OSError as error:
        raise ConfigError(error.strerror or str(error)) from None


def _dataset_rows(path: str, config: SFTConfig) -> Iterator[Row]:
    if not Path(path).is_dir() and not may_be_hub_name(path):
        raise ConfigError("No such file or directory")
    table = open_dataset(path, config.subset, config.split, "this folder has no run's config.yaml")
    return table.rows(drop_nulls=True)
