"""What an entry's settings come to by dotted key, defaults included, and which of them the user pinned."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from sb3_ext.config import RunConfig
from sb3_ext.config.constructor import checked_arguments
from sb3_ext.config.registry import keyword_parameters


class EntryValues:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._parameters = keyword_parameters(config.algorithm)

    @cached_property
    def _values(self) -> dict[str, Any]:
        defaults = {name: value for name, value in checked_arguments(self._config).items() if name != "policy"}
        return {"n_envs": 1} | defaults | self._config.hyperparams

    def get(self, key: str) -> Any:
        """None where neither the entry nor the constructor says."""
        value: Any = self._values
        for name in key.split("."):
            if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            elif isinstance(value, dict):
                value = value.get(name)
            elif not (name == "type" and isinstance(value, str)):
                return None
        return value

    def is_real(self, key: str) -> bool:
        """The env's arguments have no schema, so for them the entry's value decides."""
        parameter = self._parameters.get(key)
        annotated = parameter is not None and parameter.annotation in (float, float | None)
        return annotated or isinstance(self.get(key), float) or key in ("language.coef", "language.penalty")

    def is_pinned(self, key: str) -> bool:
        """Pinning `target_update` to a name pins its type and leaves its settings free; a mapping pins its own keys."""
        leaves = [leaf for pinned in self._config.pinned for leaf in _leaves(pinned, self.get(pinned))]
        return any(f"{leaf}.".startswith(f"{key}.") or key.startswith(f"{leaf}.") for leaf in leaves)


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield f"{key}.type" if isinstance(value, str) else key
