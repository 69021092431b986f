"""Changes laid over an entry: `-params key:value`, and the values that a search picks."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sb3_ext.config.documents import parse_document
from sb3_ext.config.expressions import DECIMAL_NUMBER, parse_expression
from sb3_ext.errors import InputError, OptionError
from sb3_ext.rules.validation import EXPONENT_NUMBER

# Keys whose text the zoo hands to `eval`.
EXPRESSION_KEYS = ("normalize", "policy_kwargs", "replay_buffer_kwargs", "monitor_kwargs", "rollout_buffer_kwargs")
# An option of ours, and SB3's ways of saying the same thing.
_RIVALS = {
    "target_update": ("tau", "target_update_interval"),
    "exploration": ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"),
}
# What `target_update.tau:0.01` and the like choose where the entry has made no choice.
_IMPLIED_TYPES = {"target_update.tau": "polyak", "replay.alpha": "prioritized", "replay.beta": "prioritized"}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`["gamma:0.9", "target_update:polyak"]` as a mapping. The last of a repeated key wins."""
    parsed = {}
    for assignment in assignments:
        match = re.fullmatch(r"\s*(\w+(?:\.[\w/-]+)*)\s*[:=](.+)", assignment, flags=re.DOTALL)
        if not match:
            raise InputError(f"cannot read {assignment!r}. Write key:value with no space, such as gamma:0.99.")
        try:
            parsed[match[1]] = _parse_value(match[2].strip())
        except InputError as error:
            raise OptionError(match[1], str(error)) from error
    return parsed


def _parse_value(text: str) -> Any:
    """A Python literal as the zoo takes it, else YAML's inline form, else plain text."""
    if EXPONENT_NUMBER.match(text) or DECIMAL_NUMBER.match(text) or text in (".inf", "-.inf", "~"):
        return parse_document(text, "value", typed=True).data
    if re.match(r"""[^'"(\[{]*#""", text):  # Python would drop the rest as a comment
        return text
    try:
        return parse_expression(text)
    except InputError:
        if re.search(r"\w\(|^lambda\b|^[('\"]", text):
            raise
        return parse_document(text, "value", typed=True).data if text.startswith(("[", "{")) else text


def parse_expression_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    parsed = dict(entry)
    for key in EXPRESSION_KEYS:
        if isinstance(text := entry.get(key), str):
            try:
                parsed[key] = parse_expression(text)
            except InputError as error:
                raise OptionError(key, str(error)) from error
    return parsed


def without_rivals(entry: Mapping[str, Any], chosen: Collection[str], kept: Collection[str] = ()) -> dict[str, Any]:
    """`entry` without the inherited keys that the `chosen` ones replace."""
    replaced: set[str] = set()
    for ours, theirs in _RIVALS.items():
        if entry.get(ours) in (None, "epsilon", {"type": "epsilon"}):  # these go together with SB3's keys
            continue
        if ours in chosen:
            replaced.update(theirs)
        if any(key in chosen for key in theirs):
            replaced.add(ours)
    return {key: value for key, value in entry.items() if key not in replaced or key in chosen or key in kept}


def apply_overrides(entry: Mapping[str, Any], overrides: Mapping[str, Any], pinned: Collection[str]) -> dict[str, Any]:
    """A changed copy of `entry`. What earlier overrides `pinned` is never dropped as inherited."""
    changed = dict(entry)
    overrides = parse_expression_keys(overrides)
    for key in sorted(overrides, key=lambda key: (key.count("."), not key.endswith(".type"))):
        changed = _with_value(changed, key.split("."), overrides[key], "", pinned)
    return without_rivals(changed, _top_level(overrides), kept=_top_level(pinned))


def _top_level(keys: Iterable[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def _with_value(current: Any, path: list[str], value: Any, prefix: str, pinned: Collection[str]) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(current, list) and name.isdecimal() and int(name) < len(current):
        index = int(name)
        item = _with_value(current[index], rest, value, f"{prefix}{name}.", pinned)
        return [*current[:index], item, *current[index + 1 :]]
    settings = _as_settings(current, prefix + name)
    if path == ["type"] and settings.get("type", value) != value:  # another type takes other settings
        settings = {key: item for key, item in settings.items() if f"{prefix}{key}" in pinned}
    return settings | {name: _with_value(settings.get(name), rest, value, f"{prefix}{name}.", pinned)}


def _as_settings(current: Any, key: str) -> dict[str, Any]:
    """`current` as a mapping in which `key` can be set: a choice given by name becomes `{type: name}`."""
    if current is None:
        return {"type": _IMPLIED_TYPES[key]} if key in _IMPLIED_TYPES else {}
    if isinstance(current, bool):
        return {}
    if isinstance(current, str):
        return {"type": current}
    if isinstance(current, dict):
        return current
    parent = key.rpartition(".")[0]
    raise OptionError(key, f"{parent} is {current!r}, which has no settings. Set {parent} as a whole.")
