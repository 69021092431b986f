"""The zoo's Python expression strings, parsed into plain data and never evaluated. Names stay text."""

import ast
import re
import warnings
from typing import Any

from sb3_ext.config.limits import MAX_DEPTH
from sb3_ext.errors import InputError

DECIMAL_NUMBER = re.compile(r"^[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)$")

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    "null": None,
    "inf": float("inf"),
}
_ALLOWED = "numbers, text, names such as nn.ReLU, lists, tuples, {...} and dict(...)"


def decimal_number(text: str) -> int | float:
    """In base 10, whatever zeros lead it."""
    digits = text.replace("_", "")
    return float(digits) if "." in digits else int(digits)


def parse_expression(text: str) -> Any:
    """`"dict(net_arch=[64], activation_fn=nn.ReLU)"` gives `{"net_arch": [64], "activation_fn": "nn.ReLU"}`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"cannot read the expression {text[:80]!r}: {getattr(error, 'msg', 'too long')}") from error
    return _value(tree.body, depth=0)


def _value(node: ast.expr | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"an expression may be nested at most {MAX_DEPTH} deep")
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=ast.Constant(value=int() | float() as value)):
            return -value if isinstance(sign, ast.USub) else value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -float("inf")
        case ast.Name(id=name):
            return _WORDS.get(name.lower(), name)
        case ast.Attribute(value=ast.Name(id=owner_name), attr=name):
            return f"{owner_name}.{name}"
        case ast.Attribute(value=ast.Attribute() as owner, attr=name):
            return f"{_value(owner, depth + 1)}.{name}"
        case ast.List(elts=items):
            return [_value(item, depth + 1) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item, depth + 1) for item in items)
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant | ast.Name) for key in keys):
            return _mapping([_key(key, depth + 1) for key in keys], values, depth)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(k.arg for k in keywords):
            return _mapping([keyword.arg for keyword in keywords], [keyword.value for keyword in keywords], depth)
    kind = {ast.Call: "a call", ast.BinOp: "arithmetic", ast.Lambda: "a lambda"}.get(type(node), "this")
    raise InputError(f"expressions are not evaluated, so {kind} is not allowed. Use {_ALLOWED}, or a .py config.")


def _key(node: ast.expr | None, depth: int) -> Any:
    is_word = isinstance(node, ast.Name) and node.id.lower() not in ("true", "false", "null")
    return ast.unparse(node) if node and is_word else _value(node, depth)


def _mapping(keys: list[Any], values: list[ast.expr], depth: int) -> dict[Any, Any]:
    mapping = {}
    for key, value in zip(keys, values, strict=True):
        if key in mapping:
            raise InputError(f"duplicate key {key!r} in the expression. Keep one.")
        mapping[key] = _value(value, depth + 1)
    return mapping
