"""Opens UTF-8 data files and reads JSON rows in little memory, for `qa` and for `roll sft`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from roll.errors import ConfigError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHARACTERS_AT_ONCE = 2**16
# What may stand between two rows: JSON Lines, an array and indented objects are all read alike.
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,\[\]]*")


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 file. A decoding error in the block becomes a ConfigError with the line."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError:
        with file.open("rb") as raw:
            lines = enumerate(raw, 1)
            line = next(n for n, data in lines if data.decode(errors="ignore").encode() != data)
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def json_rows(stream: TextIO) -> Iterator[tuple[str, Any]]:
    """Yields each row's location, such as "line 3" or in an array "line 1, item 3", and its value.

    Raises ConfigError if the JSON is broken or cut short.
    """
    decoder, text, end = json.JSONDecoder(), "", 0  # a piece of the file, parsed up to `end`
    line, item, open_arrays = 1, 1, 0
    columns_before = 0  # how many characters of the piece's first line were in earlier pieces
    while True:
        start = _BETWEEN_ROWS.match(text, end).end()  # type: ignore[union-attr]
        gap = text[end:start]
        line, item = line + gap.count("\n"), 1 if "[" in gap else item
        open_arrays += gap.count("[") - gap.count("]")
        where = f"line {line}, item {item}" if open_arrays > 0 else f"line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An error on the piece's last line may only mean that the row hasn't been read whole.
            # Doubling the piece keeps the time linear in the length of a long row.
            size = max(_CHARACTERS_AT_ONCE, len(text) - start)
            if "\n" not in text[error.pos :] and (more := stream.read(size)):
                newline = text.rfind("\n", 0, start)
                columns_before = columns_before + start if newline < 0 else start - newline - 1
                text, end = text[start:] + more, 0
                continue
            if start == len(text):
                break
            line += text.count("\n", start, error.pos)
            column = error.colno + (columns_before if error.lineno == 1 else 0)
            cause = f"{error.msg.removesuffix(' at')} (line {line}, column {column})"
            raise ConfigError(f"{where}: the JSON is broken: {cause}") from None
        except (RecursionError, ValueError) as error:  # very deep nesting, or a very long integer
            raise ConfigError(f"{where}: the JSON can't be read: {error}") from None
        yield where, value
        line, item = line + text.count("\n", start, end), item + 1
    if open_arrays > 0:
        raise ConfigError(f"line {line}: the file ends before its closing ]")
