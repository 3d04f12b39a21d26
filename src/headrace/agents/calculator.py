"""A tool for arithmetic."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from headrace.agents.tools import ToolError
from headrace.agents.user_code import inline

MAX_LENGTH = 500
MAX_DIGITS = 300

_LIMIT = 10**MAX_DIGITS
_SYMBOLS = re.compile(r"[0-9eE.+\-*/%^() ]+")
_LEADING_ZEROS = re.compile(r"(?<![0-9.])0+(?=[0-9])")
_UNREADABLE = "use only numbers, parentheses and + - * / // % **"


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise OverflowError
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: left // right if left % right == 0 else left / right,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@inline
def calculator(expression: str) -> str:
    """Works out an arithmetic expression."""
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"the expression is longer than {MAX_LENGTH} characters")
    expression = " ".join(expression.split())
    # Python's parser prints warnings for some text, such as `1if`.
    if not _SYMBOLS.fullmatch(expression):
        raise ToolError(_UNREADABLE)
    try:
        value = _value(ast.parse(_LEADING_ZEROS.sub("", expression).replace("^", "**"), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError(_UNREADABLE) from None
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError(f"a number has more than {MAX_DIGITS} digits") from None
    return str(value) if isinstance(value, int) else f"{value + 0.0:.15g}"


def _value(node: ast.AST) -> int | float:
    value: Any
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        value = node.value
    elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    elif isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_value(node.operand))
    else:
        raise ToolError(_UNREADABLE)
    if not isinstance(value, int | float):
        raise ToolError("the result is not a real number")
    if abs(value) >= _LIMIT:
        raise OverflowError
    return value
