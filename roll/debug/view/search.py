"""Filters and sorts all episodes of a served run. source.js does the same for a page's sample."""

import json
import re
from collections.abc import Mapping
from operator import attrgetter

from roll.debug.view.index import Batch, Index, Row, batch_of, shown_reward

_FILTERS = ("split", "step", "env", "end", "success", "solved", "seed")
_ORDERS = {"latest": ("step", True), "highest": ("reward", True), "lowest": ("reward", False)}
_ID = re.compile(r"(train|eval)-\d+-")
_ESCAPE_STARTS = (rb"\\", rb"\\u", rb"\\u.", rb"\\u..", rb"\\u...")  # of \n or \u2019, as patterns


class Search:
    """Finds rows of an index. Remembers the last phrase's matches, so that paging reads no file."""

    def __init__(self, index: Index) -> None:
        self._index, self._phrase = index, ""
        self._found: dict[Batch, tuple[list[Row], set[Row]]] = {}  # the rows searched, and found

    def find(self, query: Mapping[str, str]) -> list[Row]:
        """Returns the rows that match the page's filters, in the order that the page asks for."""
        rows = self._index.rows
        for name in filter(query.get, _FILTERS):
            field = attrgetter(name)
            wanted = int(query[name]) if name in ("step", "seed") else query[name]
            rows = [row for row in rows if field(row) == wanted]
        if query.get("least"):
            least = float(query["least"])
            rows = [r for r in rows if r.reward >= least or shown_reward(r.reward) >= least]
        if query.get("most"):
            most = float(query["most"])
            rows = [r for r in rows if r.reward <= most or shown_reward(r.reward) <= most]
        if phrase := query.get("q", "").strip():
            rows = self._with_phrase(rows, phrase)
        if order := _ORDERS.get(query.get("order", "")):
            rows = sorted(rows, key=attrgetter(order[0]), reverse=order[1])
        return rows

    def _with_phrase(self, rows: list[Row], phrase: str) -> list[Row]:
        if _ID.match(phrase):
            return [row for row in rows if phrase in row.id]
        if phrase != self._phrase:
            self._phrase, self._found = phrase, {}
        found: set[Row] = set()
        for batch in set(map(batch_of, rows)):
            own = self._index.batches[batch]
            if batch not in self._found or self._found[batch][0] is not own:
                self._found[batch] = own, _matches(self._index.read(batch), own, phrase)
            found |= self._found[batch][1]
        return [row for row in rows if row in found]


def _matches(data: bytes, rows: list[Row], phrase: str) -> set[Row]:
    """Returns the rows that have the phrase in a JSON string value, without parsing the JSON."""
    data, needle = data.lower(), json.dumps(phrase)[1:-1].lower().encode()
    if needle not in data:
        return set()
    # A match must not start inside an escape, or "nan" would be found in "\nAnswer". The needle
    # comes before these checks, because a pattern that starts with plain text is much faster.
    checks = b"".join(rb"(?<![^\\]%b.{%d})" % (start, len(needle)) for start in _ESCAPE_STARTS)
    # The byte after the next quote tells a value from a key, and from a number such as a token id.
    pattern = re.compile(re.escape(needle) + checks + rb'[^"\\]*+(?:\\.[^"\\]*+)*+"(.)')
    return {
        row
        for row in rows
        if any(m[1] in b",]}" for m in pattern.finditer(data, row.start, row.start + row.size))
    }
