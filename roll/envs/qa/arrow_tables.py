"""Reads the rows of a Parquet file or a dataset in little memory, for `qa` and for `roll sft`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from roll.errors import ConfigError

_BATCH = 256  # rows read at once. It is small because rows may hold images


class ArrowTable(NamedTuple):
    names: tuple[str, ...]
    batches: Callable[[list[str] | None], Iterable[Any]]  # of the named columns, or of all

    def rows(
        self, names: list[str] | None = None, drop_nulls: bool = False
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row's location, such as "row 3", and its cells as JSON would hold them.

        `drop_nulls` removes the nulls with which Arrow fills the fields that only other rows have.
        """
        number = 0
        for batch in self.batches(names):
            keys = batch.schema.names
            is_plain = not drop_nulls and not any("arrow.json" in str(f.type) for f in batch.schema)
            convert = _struct_converter(batch.schema, drop_nulls)
            for cells in zip(*map(_values, batch.columns), strict=True):
                number += 1
                row = dict(zip(keys, cells, strict=True))
                try:
                    row = row if is_plain else convert(row)
                except ValueError as error:
                    raise ConfigError(f"row {number}: a JSON column is broken: {error}") from None
                yield f"row {number}", row


@contextmanager
def open_parquet(file: Path) -> Iterator[ArrowTable]:
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            # By default a whole row group, which is often the whole file, is read at once.
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
            yield ArrowTable(
                tuple(parquet.schema_arrow.names),
                lambda names: parquet.iter_batches(_BATCH, columns=names, use_threads=False),
            )
    except pyarrow.ArrowException as error:
        raise ConfigError(f"this is not a readable Parquet file: {error}") from None


def may_be_hub_name(path: str) -> bool:
    """Returns whether `path` has the form of a Hub dataset's name, such as openai/gsm8k."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path))


def open_dataset(path: str, subset: str | None, split: str | None, if_folder: str) -> ArrowTable:
    """Loads a dataset by its name or folder. `if_folder` starts the error message for a folder."""
    kind = if_folder if Path(path).is_dir() else "there is no such file"
    try:
        import datasets
    except ImportError:
        raise ConfigError(f"{kind}, and reading a dataset needs `pip install datasets`") from None
    try:
        data = datasets.load_dataset(path, subset, split=split or "train")
    except Exception as error:  # dataset builders and the hub raise many kinds of error
        raise ConfigError(f"{kind}, and it didn't load as a dataset: {error}") from None

    def batches(names: list[str] | None) -> Iterable[Any]:
        return (data.select_columns(names) if names else data).with_format("arrow").iter(_BATCH)

    return ArrowTable(tuple(data.column_names), batches)


def _values(column: Any) -> list[Any]:
    if column.type == "float32":  # cast via text, or 0.1 would become 0.10000000149
        column = column.cast("string").cast("float64")
    return column.to_pylist()


def _converter(kind: Any, drop_nulls: bool, name: str = "") -> Callable[[Any], Any]:
    """Returns a function that gives a value of this Arrow type the form that it had as JSON."""
    if getattr(kind, "extension_name", "") == "arrow.json":  # how `datasets` stores mixed types
        return _content_from_json if name == "content" else json.loads
    if str(kind).startswith("struct"):
        return _struct_converter(kind, drop_nulls)
    if "list" in str(kind).partition("<")[0]:
        convert = _converter(kind.value_type, drop_nulls)
        return lambda items: [item if item is None else convert(item) for item in items]
    return lambda value: value


def _content_from_json(text: str) -> Any:
    """Decodes a message's content from a JSON column, into text, a list of parts or None.

    `datasets` doesn't quote text that is valid JSON, such as 7, so that text is returned as it is.
    """
    value = json.loads(text)
    is_parts = isinstance(value, list) and all(isinstance(p, dict) and "type" in p for p in value)
    return value if isinstance(value, str | None) or (value and is_parts) else text


def _struct_converter(fields: Iterable[Any], drop_nulls: bool) -> Callable[[Any], Any]:
    convert = {field.name: _converter(field.type, drop_nulls, field.name) for field in fields}
    return lambda row: {
        key: item if item is None else convert[key](item)
        for key, item in row.items()
        if item is not None or not drop_nulls
    }
