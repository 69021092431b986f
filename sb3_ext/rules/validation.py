"""Checking what a user gives: the kinds of value, the errors that name the key at fault, and choices as plain data."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    AllowInfNan,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.storage.imports import import_object, is_import_path
from sb3_ext.storage.numbers import EXPONENT_NUMBER, exponent_number

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

# Kinds of value


def as_number(value: object) -> object:
    """Read a number with an exponent that came as text, and refuse a boolean, which Python would take for 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return exponent_number(value) if isinstance(value, str) and EXPONENT_NUMBER.match(value) else value


def _or_never(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return value if value == math.inf else handler(as_number(value))


Finite = Annotated[float, AllowInfNan(False), BeforeValidator(as_number)]
Positive = Annotated[Finite, Field(gt=0)]
NonNegative = Annotated[Finite, Field(ge=0)]
Probability = Annotated[Finite, Field(ge=0, le=1)]
Share = Annotated[Finite, Field(gt=0, le=1)]
Limit = Annotated[float, Field(gt=0)]  # infinity sets none
Whole = Annotated[int, Field(lt=2**63), BeforeValidator(as_number)]
Count = Annotated[Whole, Field(ge=1)]
Interval = Annotated[int, Field(ge=1), WrapValidator(_or_never)]  # the steps between two events; infinity is never


def described(expected: str) -> WrapValidator:
    """Give a union one message, in place of one for each of its members."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}, not {_shown(value)}") from None

    return WrapValidator(validate)


# Checking a value against its kind

_adapter = cache(TypeAdapter)


def validated(key: str, kind: object, value: object) -> Any:
    """A Python argument as the annotation `kind` describes it, or an error that names `key`."""
    try:
        result = _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first.get("ctx", {}).get("error") or f"{first['msg'].removeprefix('Input ')}, not {value!r}"
        raise OptionError(key, str(reason)) from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise OptionError(key, f"should be a number, not {value!r}")
    return result


def validated_setting(key: str, kind: object, value: object) -> Any:
    """As `validated`, for a value of a config: the error is in YAML's words, and names the nested key at fault."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise _setting_error(error, key, ()) from None


def validate_model(schema: type[Model], value: object, key: str = "") -> Model:
    """A section of a config as an instance of `schema`. `key` is where the section stands."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _setting_error(error, key, schema.model_fields) from None


def validate_flags(schema: type[Model], values: Mapping[str, object]) -> Model:
    """As `validate_model`, for settings that are also a command's flags, which an error then names."""
    try:
        return validate_model(schema, values)
    except OptionError as error:
        raise InputError(f"--{error.key.replace('_', '-')}: {error.reason}") from error


@contextmanager
def blamed_on(key: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report input errors in the block, and errors of the given `kinds`, as the fault of the option `key`."""
    blamed: tuple[type[Exception], ...] = (InputError, *kinds)
    try:
        yield
    except OptionError:
        raise
    except blamed as error:
        raise OptionError(key, str(error) or type(error).__name__) from error


class UnknownKeyError(OptionError):
    """A key that no schema has. Its reason names the key already."""

    def __str__(self) -> str:
        return self.reason


def unknown_key(key: str, known: Iterable[str]) -> UnknownKeyError:
    """The error for a dotted key whose last part is not `known`, with the nearest name or else all of them."""
    parent, _, name = key.rpartition(".")
    known = sorted(known)
    hint = did_you_mean(name, known) or (f" The settings are: {', '.join(known)}." if known else "")
    return UnknownKeyError(key, f"unknown setting {name!r}{f' in {parent}' if parent else ''}.{hint}")


def _setting_error(error: ValidationError, prefix: str, known: Iterable[str]) -> OptionError:
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # a typo explains a missing key
    key = ".".join(filter(None, [prefix, *map(str, first["loc"])]))
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, OptionError):  # from a nested schema, which knows its own keys
        return cause
    if first["type"] == "extra_forbidden":
        return unknown_key(key, known if len(first["loc"]) == 1 else ())
    if first["type"] == "missing":
        return OptionError(key, "is required")
    if cause is not None:
        return OptionError(key, str(cause))
    expected = re.sub(r"^Input |valid |, (unable|got) .*", "", first["msg"])
    expected = expected.replace("integer", "whole number").replace("dictionary", "mapping")
    return OptionError(key, f"{expected}, not {_shown(first['input'])}")


def _shown(value: object) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


# Choices: a name, or a mapping with `type` and that type's settings

Choice = str | Mapping[str, Any]


def build_choice(key: str, choice: Choice, types: Mapping[str, type[T]], base: type[T]) -> T:
    """The object that `choice` describes: one of `types`, or a subclass of `base` by its import path."""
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


def construct(key: str, cls: type[T], settings: Mapping[str, object], also_valid: Iterable[str] = ()) -> T:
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
