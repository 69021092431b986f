"""From a `search` block, or an algorithm's default one, to a `Space` in which every value has been tried."""

import logging
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from sb3_ext.config import RunConfig
from sb3_ext.config.documents import read_document
from sb3_ext.config.hyperparameters import Training
from sb3_ext.config.recipe import ENV_KEYS
from sb3_ext.config.registry import algorithm_class, algorithm_name, keyword_parameters, options_schema
from sb3_ext.config.run_config import EntryValues
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.tuning.space import Dimension, Space, label, matches

logger = logging.getLogger("sb3_ext")

DEFAULT_SPACES = Path(__file__).with_name("spaces.yml")
MAX_CHOICES = 1000  # in a whole space: each is validated before the study starts


def fit_space(config: RunConfig) -> Space:
    """The space to search for `config`. What the entry rules out is an error in its own block, or else is left out."""
    with config.located():
        fitting = _Fitting(config)
        for dimension in fitting.candidates:
            fitting.add(dimension)
        if not fitting.dimensions:
            raise OptionError("search", "nothing is left to search: every setting is pinned or never applies")
    return Space(config, fitting.dimensions)


def _parse(config: RunConfig, values: EntryValues) -> dict[str, Dimension]:
    block = default_search(config) if config.search is None else config.search
    if not block or not isinstance(block, dict):
        raise OptionError("search", "expected settings with their ranges, such as gamma: {low: 0.9, high: 0.999}")
    specs = (spec.get("choices") if isinstance(spec, dict) else spec for spec in block.values())
    if sum(len(choices) if isinstance(choices, list) else 1 for choices in specs) > MAX_CHOICES:
        raise OptionError("search", f"may have at most {MAX_CHOICES} ranges and choices in all")
    return {str(key): Dimension.parse(str(key), spec, values.is_real(str(key))) for key, spec in block.items()}


def default_search(config: RunConfig) -> dict[str, object]:
    """The `search` block of an entry that has none: that of spaces.yml, with the schema's ranges filled in."""
    if (name := algorithm_name(config.algorithm)) is None:
        raise OptionError("search", f"no default space ships for {config.algo}. Add a search block to the entry.")
    schema = options_schema(algorithm_class(name))  # SB3's own DQN, given by import path, starts from ours too
    declared = schema.search_ranges() if schema else {}
    return {key: spec or declared[key] for key, spec in read_document(DEFAULT_SPACES).data[name].items()}


def _in_order(dimensions: dict[str, Dimension]) -> list[Dimension]:
    """As written, but for each coming after the choices that it depends on."""
    needs = {key: {*each.when, *_owners(key)} & dimensions.keys() for key, each in dimensions.items()}
    try:
        depths: dict[str, int] = {}
        for key in TopologicalSorter(needs).static_order():
            depths[key] = max((depths[other] + 1 for other in needs[key]), default=0)
    except CycleError as error:
        raise OptionError(f"search.{error.args[1][0]}", f"when goes in a circle: {', '.join(error.args[1])}") from None
    return sorted(dimensions.values(), key=lambda each: depths[each.key])


def _owners(key: str) -> list[str]:
    """The keys under which the choice could be made that `key` is a setting of."""
    parent = key.rpartition(".")[0]
    return [owner for owner in (parent, f"{parent}.type") if parent and owner != key]


class _Fitting:
    """Tries each dimension against the entry, in turn, and keeps those that it accepts."""

    def __init__(self, config: RunConfig) -> None:
        self.values = EntryValues(config)
        self.candidates = _in_order(_parse(config, self.values))
        self.dimensions: dict[str, Dimension] = {}
        self._config, self._is_default = config, config.search is None
        self._contexts: dict[str, dict[str, object]] = {}  # for each dimension, overrides under which it applies

    def add(self, dimension: Dimension) -> None:
        if self.values.is_pinned(dimension.key):
            return self._leave_out(dimension, "it is pinned")
        for other, wanted in dimension.when.items():
            self._check_condition(dimension.key, other, wanted)
            if not self._options(other, wanted):
                return self._leave_out(dimension, f"{other} is never {' or '.join(str(label(x)) for x in wanted)}")
        when = {other: wanted for other, wanted in dimension.when.items() if other in self.dimensions}
        dimension = replace(dimension, when=self._implied_condition(dimension) | when)
        context: dict[str, object] = {}
        for other, wanted in dimension.when.items():
            context |= self._contexts[other] | {other: self._options(other, wanted)[0]}
        return self._add_what_is_accepted(dimension, context)

    def _check_condition(self, key: str, other: str, wanted: list[object]) -> None:
        if self._is_default:
            return
        known = [*keyword_parameters(self._config.algorithm), *ENV_KEYS, *Training.model_fields]
        if other.partition(".")[0] not in known:
            raise OptionError(f"search.{key}.when", f"unknown setting {other!r}.{did_you_mean(other, known)}")
        if other in self.dimensions and not self._options(other, wanted):
            raise OptionError(f"search.{key}.when", f"none of {wanted} is among the choices of {other}")

    def _options(self, key: str, wanted: list[object]) -> list[object]:
        """Those of `wanted` that `key` can be, in the search or else in the entry."""
        possible = (self.dimensions[key].choices or []) if key in self.dimensions else [self.values.get(key)]
        return [value for value in possible if matches(value, wanted)]

    def _implied_condition(self, dimension: Dimension) -> dict[str, list[object]]:
        """A setting of a searched choice applies under the types that take it: `tau` under polyak, not hard."""
        for owner in self.dimensions.keys() & _owners(dimension.key) - dimension.when.keys():
            choices, setting = self.dimensions[owner].choices or [], {dimension.key: dimension.samples()[-1]}
            taking = [x for x in choices if not _refusal(self._config, self._contexts[owner] | {owner: x} | setting)]
            if taking and len(taking) < len(choices):
                return {owner: taking}
        return {}

    def _add_what_is_accepted(self, dimension: Dimension, context: dict[str, object]) -> None:
        key, accepted = dimension.key, []
        for value in dimension.samples():
            overrides = self._any_owner(key) | context | {key: value}
            if (refusal := _refusal(self._config, overrides)) is None or self._works_with_another(key, overrides):
                accepted.append(value)
            elif not self._is_default and not self._clashes_with_pins(key, overrides):
                raise OptionError(f"search.{key}", f"with {label(value)}: {refusal}")
        if len(accepted) < len(dimension.samples()):
            if dimension.choices is None or not accepted:
                return self._leave_out(dimension, "it cannot be set together with what is pinned")
            dimension = Dimension.of_choices(key, accepted, dimension.when)
        self.dimensions[key], self._contexts[key] = dimension, context
        return None

    def _any_owner(self, key: str) -> dict[str, object]:
        return {owner: self.dimensions[owner].samples()[0] for owner in self.dimensions.keys() & _owners(key)}

    def _works_with_another(self, key: str, overrides: dict[str, object]) -> bool:
        """As `noise_type` does once `noise_std` is drawn too. The sampler passes over the pairs that do not."""
        others = (each for each in self.candidates if each.when.keys() <= {key} and each.key not in overrides)
        pairs = ({each.key: x} for each in others if not self.values.is_pinned(each.key) for x in each.samples())
        return any(_refusal(self._config, pair | overrides) is None for pair in pairs)

    def _clashes_with_pins(self, key: str, overrides: dict[str, object]) -> bool:
        has_pinned_type = self.values.is_pinned(f"{key.rpartition('.')[0]}.type")
        return has_pinned_type or _refusal(replace(self._config, pinned=frozenset()), overrides) is None

    def _leave_out(self, dimension: Dimension, reason: str) -> None:
        if not self._is_default:
            logger.warning(f"{dimension.key} is not searched: {reason}.")


def _refusal(config: RunConfig, overrides: dict[str, object]) -> str | None:
    """Why `config` does not take `overrides`, or None if it does."""
    try:
        config.with_overrides(overrides)
    except InputError as error:
        return str(error.__cause__ if isinstance(error.__cause__, OptionError) else error)
    return None
