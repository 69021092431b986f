"""One line of a `search` block: a range or a list of choices, and when it applies."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import BaseModel, ConfigDict, StrictBool

from sb3_ext.config.documents import PYTHON_OBJECT, plain
from sb3_ext.errors import OptionError
from sb3_ext.rules.validation import Finite, Positive, as_number, validate_model

_FORMS = "{low: 0.1, high: 1.0}, with log: true or a step if you like, or {choices: [a, b]}"


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    low: Finite | None = None
    high: Finite | None = None
    log: StrictBool = False
    step: Positive | None = None
    choices: list[Any] | None = None
    when: dict[str, Any] = {}


@dataclass(frozen=True)
class Dimension:
    """Optuna stores only scalars, so a choice goes by its label: itself if it is one, or else its JSON."""

    key: str
    distribution: BaseDistribution
    choices: list[Any] | None = None
    when: Mapping[str, list[Any]] = field(default_factory=dict)  # another key, and the values that it must have

    @classmethod
    def parse(cls, key: str, raw: Any, is_real: bool = False) -> "Dimension":
        """Whole bounds give whole numbers, unless the setting is known to be real."""
        where = f"search.{key}"
        raw = {"choices": raw} if isinstance(raw, list) else raw
        if not isinstance(raw, dict):
            raise OptionError(where, f"expected {_FORMS}. To fix a value, set it outside the search block.")
        spec = validate_model(_Spec, raw, where)
        when = {other: values if isinstance(values, list) else [values] for other, values in spec.when.items()}
        if spec.choices is None:
            is_whole = not is_real and all(_is_whole(raw.get(name, 1)) for name in ("low", "high", "step"))
            return cls(key, _range(where, spec, is_whole), when=when)
        if stray := sorted(raw.keys() - {"choices", "when"}):
            raise OptionError(where, f"has both choices and {stray[0]}. Expected {_FORMS}.")
        return cls.of_choices(key, spec.choices, when)

    @classmethod
    def of_choices(cls, key: str, choices: list[Any], when: Mapping[str, list[Any]]) -> "Dimension":
        labels = [label(choice) for choice in choices]
        if not labels:
            raise OptionError(f"search.{key}", "has no choices")
        for index, each in enumerate(labels):
            if PYTHON_OBJECT in str(each):
                raise OptionError(f"search.{key}", "a choice must be plain data or a class that can be imported")
            if each in labels[:index]:
                raise OptionError(f"search.{key}", f"has the choice {each} twice")
        return cls(key, CategoricalDistribution(labels), choices, when)

    def value(self, stored: Any) -> Any:
        return stored if self.choices is None else self.choices[int(self.distribution.to_internal_repr(stored))]

    def samples(self) -> list[Any]:
        """Values that stand for all: every choice, or a range's ends and a point between them."""
        if self.choices is not None:
            return self.choices
        bounds: Any = self.distribution
        inside = bounds.low + (bounds.step or (bounds.high - bounds.low) * 0.37)
        return [bounds.low, bounds.high, min(inside, bounds.high)]

    def describe(self) -> dict[str, Any]:
        if isinstance(self.distribution, CategoricalDistribution):
            described: dict[str, Any] = {"choices": list(self.distribution.choices)}
        else:
            described = {name: getattr(self.distribution, name) for name in ("low", "high", "log", "step")}
        return described | ({"when": dict(self.when)} if self.when else {})


def _is_whole(bound: Any) -> bool:
    """As it was written, in quotes or not: 1e3 is whole, and 1.0 is not."""
    number = as_number(bound)
    return "." not in number if isinstance(number, str) else isinstance(number, int)


def _range(where: str, spec: _Spec, is_whole: bool) -> BaseDistribution:
    low, high, step = spec.low, spec.high, spec.step
    if low is None or high is None:
        raise OptionError(where, f"has no {'low' if low is None else 'high'}. Expected {_FORMS}.")
    if low > high:
        raise OptionError(where, f"low ({low:g}) is above high ({high:g})")
    if spec.log and low <= 0:
        raise OptionError(where, f"a log scale needs low above 0, not {low:g}")
    if spec.log and step is not None:
        raise OptionError(where, "a log scale cannot have a step")
    if step is not None and abs((steps := (high - low) / step) - round(steps)) > 1e-9:
        raise OptionError(where, f"steps of {step:g} from {low:g} do not end at {high:g}")
    if is_whole:
        return IntDistribution(int(low), int(high), log=spec.log, step=int(step or 1))
    return FloatDistribution(low, high, log=spec.log, step=step)


def label(value: Any) -> bool | int | float | str | None:
    if isinstance(value, bool | int | float | str | None):
        return value
    return data if isinstance(data := plain(value), str) else json.dumps(data, sort_keys=True, ensure_ascii=False)


def matches(value: Any, wanted: list[Any]) -> bool:
    """A choice with settings also goes by its type, and `true` stands for anything that is set."""
    names = [label(value), *([value.get("type")] if isinstance(value, dict) else [])]
    return any(label(each) in names or (each is True and bool(value)) for each in wanted)
