"""A run's config as flat text, in which two ways of writing the same value are the same."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_ext.config.documents import read_document
from sb3_ext.config.overrides import parse_expression_keys
from sb3_ext.errors import InputError

_FLAGS_THAT_CHANGE_THE_RESULT = ("trained_agent", "preload_replay", "eval_env_kwargs")


def read_mapping(path: Path) -> dict[str, Any]:
    data = read_document(path, stored=True).data if path.is_file() else None
    if not isinstance(data, dict):
        raise InputError(f"{path} is missing or damaged")
    return data


def flat_settings(config: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, str]:
    """By dotted key, as `-params` takes them."""
    settings = {key: flags[key] for key in _FLAGS_THAT_CHANGE_THE_RESULT if flags.get(key)}
    for key, value in config.items():
        settings[key] = value
        with suppress(InputError):  # an expression that only `eval` could read is compared as its text
            settings |= parse_expression_keys({key: value})
    return dict(_flattened("", settings))


def _flattened(prefix: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        key = prefix[:-1] if name == "type" and prefix else f"{prefix}{name}"  # `polyak` is `{type: polyak}`
        if isinstance(value, dict):
            yield from _flattened(f"{key}.", value) if value or not prefix else [(key, "{}")]
        elif value is not None or key != "env_kwargs":
            yield key, _as_text(value)


def _as_text(value: Any) -> str:
    match value:
        case bool() | None:
            return {True: "true", False: "false", None: "null"}[value]
        case float() if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        case list() | tuple():
            return f"[{', '.join(map(_as_text, value))}]"
        case dict():
            return f"{{{', '.join(sorted(f'{key}: {_as_text(item)}' for key, item in value.items()))}}}"
    return str(value)
