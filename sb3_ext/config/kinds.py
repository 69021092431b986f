"""Kinds of value for the schemas, and pydantic's errors in the words of a config."""

import re
from collections.abc import Iterable, Mapping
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

from sb3_ext.config.expressions import EXPONENT_NUMBER, exponent_number
from sb3_ext.errors import InputError, OptionError, did_you_mean

Model = TypeVar("Model", bound=BaseModel)


def as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return exponent_number(value) if isinstance(value, str) and EXPONENT_NUMBER.match(value) else value


Real = Annotated[float, AllowInfNan(False), BeforeValidator(as_number)]
Whole = Annotated[int, Field(lt=2**63), BeforeValidator(as_number)]
Positive = Annotated[Real, Field(gt=0)]
NotNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Count = Annotated[Whole, Field(ge=1)]


def described(expected: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}, not {_shown(value)}") from None

    return WrapValidator(validate)


class UnknownKeyError(OptionError):
    """Its reason names the key already."""

    def __str__(self) -> str:
        return self.reason


def unknown_key(key: str, known: Iterable[str]) -> UnknownKeyError:
    parent, _, name = key.rpartition(".")
    known = sorted(known)
    hint = did_you_mean(name, known) or (f" The settings are: {', '.join(known)}." if known else "")
    return UnknownKeyError(key, f"unknown setting {name!r}{f' in {parent}' if parent else ''}.{hint}")


def validate(adapter: TypeAdapter[Any], value: Any, key: str) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise _option_error(error, key, ()) from None


def validate_model(schema: type[Model], value: Any, key: str = "") -> Model:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _option_error(error, key, schema.model_fields) from None


def validate_flags(schema: type[Model], values: Mapping[str, Any]) -> Model:
    """For settings that are also a command's flags, which an error then names."""
    try:
        return validate_model(schema, values)
    except OptionError as error:
        raise InputError(f"--{error.key.replace('_', '-')}: {error.reason}") from error


def _option_error(error: ValidationError, prefix: str, known: Iterable[str]) -> OptionError:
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


def _shown(value: Any) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
