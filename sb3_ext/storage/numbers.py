"""Numbers as people type them in a config or a flag, where YAML 1.1 would read text or another base."""

import re

EXPONENT_NUMBER = re.compile(r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")
DECIMAL_NUMBER = re.compile(r"^[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)$")


def exponent_number(text: str) -> int | float:
    """Read text such as `5e4`. That is how people write a count, so a whole value becomes an int."""
    number = float(text.replace("_", ""))
    return int(number) if number.is_integer() and 0 < abs(number) < 2**53 else number


def decimal_number(text: str) -> int | float:
    """Read text in base 10, whatever zeros lead it."""
    digits = text.replace("_", "")
    return float(digits) if "." in digits else int(digits)
