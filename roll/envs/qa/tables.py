"""Reads the records of a file or a dataset one at a time, never holding the whole file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from roll.envs.qa.arrow_tables import ArrowTable, may_be_hub_name, open_dataset, open_parquet
from roll.envs.qa.columns import Columns, Layout, column_key, find_layout
from roll.errors import ConfigError

# A location for error messages (such as "line 3"), the cells by column, and the columns' roles.
Record = tuple[str, dict[str, Any], Layout]

_JSON_CHUNK = 2**16  # characters
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_HEADER_SEARCH_LINES = 20
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FILE_SUFFIXES = (*_CSV_SUFFIXES, *_JSON_SUFFIXES, ".parquet")
# Numbers with a decimal comma (1,5), with a decimal point (1.5), and ambiguous numbers (1,500).
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,\d+|[1-9]\d{0,2}((\.\d{3})+(,\d+)?|(\s\d{3})+,\d+))")
_DECIMAL_POINT = re.compile(r"[-+]?(\d+\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d+)?)")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A number, then an exponent or a unit, such as "2,5 kg".
_WITH_UNIT = re.compile(r"([-+]?\d[\d.,\s]*\d)([eE][-+]?\d+|\s?[%€$£]|\s[^\W\d]+)")


def read_records(
    path: str, columns: Columns, subset: str | None = None, split: str | None = None
) -> Iterator[Record]:
    """Yields the records of a file, a dataset folder or a Hub dataset, or raises ConfigError."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if file.is_dir():
        yield from _dataset(str(file), columns, subset, split)
    elif suffix not in _FILE_SUFFIXES:
        if file.exists():
            raise ConfigError(f"the file's name must end in one of {', '.join(_FILE_SUFFIXES)}")
        if suffix in (".xlsx", ".xls") or not may_be_hub_name(path):
            raise ConfigError("No such file or directory")
        yield from _dataset(path, columns, subset, split)
    elif subset is not None or split is not None:
        raise ConfigError(
            "subset and split are for a dataset, and this is a file. Set both to null."
        )
    elif suffix == ".parquet":
        with open_parquet(file) as table:
            yield from _arrow(table, columns)
    else:
        try:
            with file.open(encoding="utf-8-sig") as stream:
                yield from (_separated if suffix in _CSV_SUFFIXES else _json)(stream, columns)
        except UnicodeDecodeError:
            with file.open("rb") as raw:
                lines = enumerate(raw, 1)
                line = next(n for n, data in lines if data.decode(errors="ignore").encode() != data)
            raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def plain_number(text: str) -> str:
    """Turns 18.0 into 18, since a program that saves a column may write either form."""
    return re.sub(r"\A(-?(?:0|[1-9]\d*))\.0+\Z", r"\1", text)


def _json(stream: TextIO, columns: Columns) -> Iterator[Record]:
    for where, record in _JsonReader(stream).items():
        if record in (None, {}):
            continue
        if not isinstance(record, dict):
            raise ConfigError(f"{where}: each row must be a JSON object")
        try:
            yield where, record, find_layout(tuple(record), columns)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None


class _JsonReader:
    """Parses consecutive JSON values, so JSON Lines, an array and indented objects all work."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._decoder = stream, json.JSONDecoder()
        self._text, self._position = "", 0  # a piece of the file, and how much of it is parsed
        self._line, self._column = 1, 1  # of that position in the file

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yields each value with its location. An array is yielded item by item."""
        while self._peek():
            if not self._take("["):
                yield f"line {self._line}", self._value()
                continue
            first_line, number = self._line, 0
            while not self._take("]"):
                if number and not self._take(","):
                    raise self._broken(first_line, "Expecting ',' or ']'")
                number += 1
                yield f"item {number}", self._value()

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if is_next := self._peek() == character:
            self._advance(self._position + 1)
        return is_next

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():  # the value may go on in the next piece
                    continue
                first_line = self._line
                self._advance(error.pos)
                raise self._broken(first_line, error.msg) from None
            self._advance(end)
            return value

    def _read_more(self) -> bool:
        # Doubling the piece keeps the time linear in the length of a long value.
        if more := self._stream.read(max(_JSON_CHUNK, len(self._text) - self._position)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        if newlines := self._text.count("\n", self._position, position):
            self._line += newlines
            self._column = position - self._text.rindex("\n", self._position, position)
        else:
            self._column += position - self._position
        self._position = position

    def _broken(self, first_line: int, cause: str) -> ConfigError:
        return ConfigError(
            f"the JSON that starts on line {first_line} is broken: "
            f"{cause} (line {self._line}, column {self._column})"
        )


def _separated(stream: TextIO, columns: Columns) -> Iterator[Record]:
    """Parses CSV-like text, detecting its delimiter, its header line and its decimal mark."""
    top = [line.rstrip("\n") for line in islice(stream, _HEADER_SEARCH_LINES)]
    if not "".join(top).strip():
        return
    delimiter, header_line, header = _header(top, columns)
    # Unnamed trailing columns would hide a cell that an unquoted delimiter has split in two.
    while header and not header[-1].strip():
        header.pop()
    layout = find_layout(tuple(header), columns)
    keys = {name: column_key(name) for name in (layout.question, *layout.answer[:1])}

    def records() -> Iterator[tuple[str, dict[str, str]]]:
        stream.seek(0)
        for where, cells in _lines(stream, delimiter, header_line):
            if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
                raise ConfigError(
                    f"{where} has {len(cells)} cells and the header has {len(header)}; "
                    f"put double quotes around a cell that holds {delimiter!r}"
                )
            record = dict.fromkeys(header, "")
            record.update(zip(header, map(str.strip, cells), strict=False))
            # Concatenated files repeat the header.
            if any(column_key(record[name]) != key for name, key in keys.items()):
                yield where, record

    answer = layout.answer[0] if layout.answer else None
    marks = _decimal_marks((cells[answer] for _, cells in records()), delimiter) if answer else ""
    for where, record in records():
        if answer:
            record[answer] = _with_decimal_point(where, record[answer], delimiter, marks)
        yield where, record, layout


def _header(top: list[str], columns: Columns) -> tuple[str, int, list[str]]:
    """Returns the header's delimiter, line number and cells, given the file's first lines.

    The header is the first line that names the most of `columns`. If no line names any, returns
    the likeliest header, so that the error message can list its names.
    """
    questions = [columns.question] if columns.question else ["question", "prompt"]
    wanted = set(map(column_key, [*questions, columns.answer or "answer"]))
    options = [
        (delimiter, number, next(_reader([line[:10_000]], delimiter)))
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
    ]
    best = max(options, key=lambda option: len(wanted & set(map(column_key, option[2]))))
    if wanted & set(map(column_key, best[2])):
        return best
    return next((option for option in options if sum(map(bool, option[2])) > 1), best)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _lines(stream: TextIO, delimiter: str, skip: int) -> Iterator[tuple[str, list[str]]]:
    """Yields the rows after the first `skip` lines."""
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = _reader(islice(stream, skip, None), delimiter, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"line {line}: {error}. A cell that opens with a double quote must close with one, "
            "and any double quote inside the cell must be doubled."
        ) from None


def _value_and_unit(answer: str, delimiter: str) -> tuple[str, str]:
    found = _WITH_UNIT.fullmatch(answer) if delimiter == ";" else None
    return (found[1], found[2]) if found else (answer, "")


def _decimal_marks(answers: Iterable[str], delimiter: str) -> str:
    """Returns the decimal marks that the unambiguous answers use: "", ",", "." or both."""
    has_commas = has_points = False
    for answer in answers:
        value, _ = _value_and_unit(answer, delimiter)
        if not _AMBIGUOUS.fullmatch(value):
            has_commas = has_commas or bool(_DECIMAL_COMMA.fullmatch(value))
            has_points = has_points or bool(_DECIMAL_POINT.fullmatch(value))
    return "," * has_commas + "." * has_points


def _with_decimal_point(where: str, answer: str, delimiter: str, marks: str) -> str:
    """Returns the answer with a decimal comma turned into a point, or raises if it is ambiguous.

    Only a semicolon-delimited file is converted, since that delimiter suggests decimal commas. The
    `marks` of the column's other numbers decide whether 1,500 means 1.5 or 1500.
    """
    value, unit = _value_and_unit(answer, delimiter)
    if delimiter == ";" and len(marks) != 1 and _AMBIGUOUS.fullmatch(value):
        whole, decimal = re.sub("[.,]", "", value), value.replace(",", ".")
        raise ConfigError(f"{where}: {value} is ambiguous; write {whole} or {decimal}0")
    if "," in marks and _DECIMAL_COMMA.fullmatch(value):
        number = re.sub(r"[.\s]", "", value).replace(",", ".")
        if delimiter == ";":
            return number + unit
        if not _AMBIGUOUS.fullmatch(value):
            fix = f"write {number}, or {value.replace(',', ', ')} for a list"
            raise ConfigError(f"{where}: {value} is ambiguous; {fix}")
    return answer


def _dataset(
    path: str, columns: Columns, subset: str | None, split: str | None
) -> Iterator[Record]:
    return _arrow(open_dataset(path, subset, split, "this is a folder"), columns)


def _arrow(table: ArrowTable, columns: Columns) -> Iterator[Record]:
    layout = find_layout(table.names, columns)
    for where, cells in table.rows(None if columns.for_rewards else sorted(layout.names)):
        yield where, cells, layout
