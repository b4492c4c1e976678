"""math-verify, for a scorer process only: importing this stops SymPy from running text."""

import logging
import resource
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

from math_verify import parse, verify

_MOST_BYTES = 4 * 2**30  # one step of a huge power can ask for all the memory
_EVALUATORS = {"sympy.parsing.sympy_parser", "sympy.utilities.lambdify"}
_ARITHMETIC = {"sympy", "Integer", "Float", "Rational", "Add", "Mul", "Pow"}


def match(reply: str, gold: str) -> bool:
    """Without math-verify's alarms, which count wall time; the process has a limit of its own."""
    expected, given = (parse(text, parsing_timeout=None) for text in (gold, reply))
    return verify(expected, given, timeout_seconds=None)


def _only_arithmetic(event: str, args: tuple[Any, ...]) -> None:
    """SymPy builds numbers with `eval`. Only math-verify's patterns keep other text from it."""
    if event == "exec" and sys._getframe(1).f_globals.get("__name__") in _EVALUATORS:
        code = args[0]
        if set(code.co_names) - _ARITHMETIC or any(type(c) is CodeType for c in code.co_consts):
            raise ValueError("only arithmetic is evaluated")


logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarms are off
with suppress(ValueError):  # the limit is lower already
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
sys.addaudithook(_only_arithmetic)
