"""Reads the records of a file or a dataset one at a time, never holding the whole file."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from roll.envs.qa.arrow_tables import ArrowTable, may_be_hub_name, open_dataset, open_parquet
from roll.envs.qa.columns import Columns, Layout, column_key, find_layout
from roll.envs.qa.text_files import JSON_SUFFIXES, json_rows, open_text
from roll.errors import ConfigError

# A location for error messages (such as "line 3"), the cells by column, and the columns' roles.
Record = tuple[str, dict[str, Any], Layout]

_HEADER_SEARCH_LINES = 20
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_FILE_SUFFIXES = (*_CSV_SUFFIXES, *JSON_SUFFIXES, ".parquet")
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
        with open_text(file) as stream:
            yield from (_separated if suffix in _CSV_SUFFIXES else _json)(stream, columns)


def plain_number(text: str) -> str:
    """Turns 18.0 into 18, since a program that saves a column may write either form."""
    return re.sub(r"\A(-?(?:0|[1-9]\d*))\.0+\Z", r"\1", text)


def _json(stream: TextIO, columns: Columns) -> Iterator[Record]:
    for where, record in json_rows(stream):
        if record in (None, {}):
            continue
        if not isinstance(record, dict):
            raise ConfigError(f"{where}: each row must be a JSON object")
        try:
            yield where, record, find_layout(tuple(record), columns)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None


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
