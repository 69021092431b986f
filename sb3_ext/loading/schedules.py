"""Schedules that were stored as functions, rebuilt from the run's config or from the numbers they closed over."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.errors import notice
from sb3_ext.storage.descriptions import Record
from sb3_ext.storage.model_zip import SCHEDULED_KEYS, SavedModel

_MAX_WRAPPING = 8


def rebuild_schedules(saved: SavedModel, config: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """`given` are the options that replace stored ones anyway."""
    # A model that the zoo's `enjoy` loaded and saved again has had its rate replaced by 0.
    zeroed = ["learning_rate"] if saved.attributes.get("learning_rate") == 0 and config.get("learning_rate") else []
    for name in [*(name for name in SCHEDULED_KEYS if name in saved.unread), *zeroed]:
        saved.unread.pop(name, None)
        schedule = _from_config(config.get(name))
        if schedule is None:
            schedule = _from_description(saved.descriptions.get(name))
        if schedule is not None:
            saved.attributes[name] = schedule
        elif name not in given:
            notice(f"{saved.name}: {name} is stored code, which is not run; further training would use the default")


def _from_config(value: Any) -> float | LinearSchedule | None:
    try:
        if isinstance(value, str) and value.startswith("lin_"):
            return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
        return float(value)
    except (TypeError, ValueError):
        return None


def _from_description(node: Any, depth: int = 0) -> float | LinearSchedule | None:
    """Recognise SB3's and the zoo's own schedules by name."""
    if not isinstance(node, Record) or depth > _MAX_WRAPPING:
        return None
    match _name_and_contents(node):
        case "constant_fn.<locals>.func", [float(value) | int(value)]:
            return float(value)
        case "linear_schedule.<locals>.func" | "SimpleLinearSchedule", [float(start)]:
            return LinearSchedule(start, 0.0, 1.0)
        case "get_linear_fn.<locals>.func", [
            float(end) | int(end),
            float(share) | int(share),
            float(start) | int(start),
        ]:
            return LinearSchedule(start, end, share)
        case "get_schedule_fn.<locals>.<lambda>" | "FloatSchedule", [inner]:
            return _from_description(inner, depth + 1)
    return None


def _name_and_contents(record: Record) -> tuple[Any, list[Any]]:
    """Of an object its attributes; of a function its free variables, which are in the order of their names."""
    match record.state, record.args:
        case dict(attributes), _:
            return record.path.rpartition(".")[2], list(attributes.values())
        case (_, {"__qualname__": name, "__closure__": [*cells]}), _:
            return name, [cell.args[0] for cell in cells if isinstance(cell, Record) and cell.args]
        case _, (_, {"qualname": name, "closure_values": [*values]}):  # cloudpickle under Python 3.7 and older
            return name, values
    return None, []
