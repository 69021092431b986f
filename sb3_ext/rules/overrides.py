"""Telling a user's own method from the one that a fast path stands in for."""

from collections.abc import Iterable
from types import FunctionType

from torch import nn

# The last three are where decorators' wrappers live.
_STOCK_PACKAGES = frozenset(
    {"sb3_ext", "stable_baselines3", "sb3_contrib", "torch", "contextlib", "typing_extensions", "warnings"}
)


def is_replaced(holder: object, name: str) -> bool:
    """Whether a method is the user's: set on `holder`, defined in a subclass, or assigned to one of its classes."""
    method = getattr(holder, name)
    return getattr(method, "__self__", holder) is not holder or not _is_stock(method)


def replaced_methods(holder: object) -> list[str]:
    """Every method that is the user's, for a `holder` whose class is ours, SB3's or torch's."""
    kind = type(holder)
    on_object = [name for name in vars(holder) if callable(getattr(kind, name, None))]
    on_classes = [
        name
        for cls in own_classes([holder])
        for name, value in vars(cls).items()
        if callable(value) and not (name.startswith("__") or isinstance(value, type) or _is_stock(value))
    ]
    return on_object + on_classes


def own_classes(holders: Iterable[object]) -> list[type]:
    """Their classes and bases, less `nn.Module`, to which other libraries add methods that change no result."""
    classes = dict.fromkeys(cls for holder in holders for cls in type(holder).__mro__)
    return [cls for cls in classes if cls is not nn.Module and _package(cls.__module__) in _STOCK_PACKAGES]


def _is_stock(method: object) -> bool:
    """Goes by the module that the code runs in, since `functools.wraps` copies `__module__`."""
    function = getattr(method, "__func__", method)
    return type(function) is FunctionType and _package(function.__globals__.get("__name__", "")) in _STOCK_PACKAGES


def _package(module: str) -> str:
    return module.partition(".")[0]
