"""Options as plain data: a choice is a name, or a mapping with `type` and that type's settings."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.storage.imports import import_object, is_import_path

T = TypeVar("T")
Choice = str | Mapping[str, Any]

Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
NonNegative = Annotated[Finite, Field(ge=0)]
Probability = Annotated[Finite, Field(ge=0, le=1)]
Share = Annotated[Finite, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1)]


def validated(key: str, kind: Any, value: Any) -> Any:
    """`value` as the annotation `kind` describes it, or an error that names `key`."""
    try:
        result = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "should")
        raise OptionError(key, f"{problem}, not {value!r}") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise OptionError(key, f"should be a number, not {value!r}")
    return result


def validated_interval(key: str, value: Any) -> Any:
    """A count of steps between two events, where infinity means never."""
    return value if value == math.inf else validated(key, Count, value)


def build_choice(key: str, choice: Choice, types: Mapping[str, type[T]], base: type[T]) -> T:
    cls, settings = split_choice(key, choice, types, base)
    return construct(key, cls, settings)


def split_choice(
    key: str, choice: Choice, types: Mapping[str, type[T]], base: type[T]
) -> tuple[type[T], dict[str, Any]]:
    """The class that `choice` names, from `types` or by the import path of a subclass of `base`, and its settings."""
    settings = dict(choice) if isinstance(choice, Mapping) else {"type": choice}
    name = settings.pop("type", None)
    valid = f"Choose from {', '.join(types)}, or give an import path."
    if not isinstance(name, str):
        raise OptionError(key, f"expected a name or a mapping with 'type', not {choice!r}. {valid}")
    if name in types:
        return types[name], settings
    if not is_import_path(name):
        raise OptionError(key, f"unknown type {name!r}.{did_you_mean(name, types)} {valid}")
    cls = import_object(name)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise OptionError(key, f"{name!r} must be a subclass of sb3_ext.{base.__name__}")
    return cls, settings


def construct(key: str, cls: type[T], settings: Mapping[str, Any], also_valid: Iterable[str] = ()) -> T:
    """`cls(**settings)`, checked against the signature of `cls`. `also_valid` are settings the caller took out."""
    parameters = dict(inspect.signature(cls).parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    parameters = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for name in settings:
        if name not in parameters and not takes_any:
            valid = [*parameters, *also_valid]
            takes = f"It takes {', '.join(valid)}." if valid else "It takes none."
            hint = did_you_mean(str(name), valid)
            raise OptionError(f"{key}.{name}", f"not a setting of this type.{hint} {takes}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise OptionError(key, f"this type needs the setting {name!r}")
    if cls.__module__.startswith("sb3_ext."):  # a user's annotations may be anything
        settings = {name: validated(f"{key}.{name}", parameters[name].annotation, settings[name]) for name in settings}
    try:
        return cls(**settings)
    except OptionError as error:
        raise OptionError(f"{key}.{error.key}", error.reason) from None
