"""Training data: sentences with the actions, and perhaps the observations, that they describe."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from json import JSONDecodeError, loads
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.errors import InputError, OptionError
from sb3_ext.language.actions import ATARI_ACTIONS, MAX_ACTIONS, numbered_actions
from sb3_ext.language.model import MAX_OBSERVATION_SIZE
from sb3_ext.language.text import plain_sentence
from sb3_ext.storage.records import read_records

FORMAT = 1
HELD_OUT_SHARE = 0.2
_IS_HELD_OUT = {"train": False, "training": False, "valid": True, "validation": True, "val": True, "test": True}
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"]*)"|'([^']*)')(?!\w)""")


@dataclass(eq=False)
class Clip:
    where: str  # file and line
    sentence: str
    actions: np.ndarray | None
    observations: np.ndarray | None
    action_names: list[str] | None
    held_out: bool | None
    group: str
    clip: str  # rows that describe the same clip are never each other's negatives


def read_clips(paths: Iterable[str | Path]) -> list[Clip]:
    clips: list[Clip] = []
    for path in paths:
        for line, row in read_records(path, ["text"]):
            try:
                clips.append(_parse_row(row, f"{path}:{line}", len(clips)))
            except InputError as error:
                raise InputError(f"{path}:{line}: {error}") from None
    if not clips:
        raise InputError("the data has no rows")
    return clips


def _parse_row(row: dict[str, Any], where: str, index: int) -> Clip:
    if str(row.get("format", FORMAT)) != str(FORMAT):
        raise InputError(f"data format {row['format']!r}; this version of sb3-ext reads {FORMAT}")
    split = str(row.get("split", "")).strip().lower()
    if split and split not in _IS_HELD_OUT:
        raise InputError(f"'split' must be train or valid, not {row['split']!r:.40}")
    if "actions" not in row and "observations" not in row:
        raise InputError("the row has no 'actions' and no 'observations'")
    names = row.get("action_names")
    if names is not None and not isinstance(names, str | list):
        raise InputError("'action_names' must be a list of names")
    clip = str(row.get("clip", f"row {index}"))
    return Clip(
        where,
        plain_sentence(row["text"], "'text'"),
        _parse_actions(row["actions"]) if "actions" in row else None,
        _parse_observations(row["observations"]) if "observations" in row else None,
        _parse_names(names, "'action_names'") if names else None,
        _IS_HELD_OUT.get(split),
        str(row.get("group", clip)),
        clip,
    )


def _items(cell: Any) -> Any:
    """A list, from JSON or from a CSV cell that separates its items with spaces, commas or semicolons."""
    return re.findall(r"""[^\s,;|\[\]"']+""", cell) if isinstance(cell, str) else cell


def _parse_names(listed: str | list[Any], key: str) -> list[str]:
    """Names may hold spaces, unless spaces alone separate them."""
    if isinstance(listed, str):
        text = listed.strip().removeprefix("[").removesuffix("]").strip()
        separators = ",;|\n" if re.search("[,;|\n]", _QUOTED.sub("", text)) else r"\s"
        name = rf"\s*(?:{_QUOTED.pattern}|([^{separators}]*))[ \t]*(?:[{separators}]\s*|$)"
        listed = ["".join(groups) for groups in re.findall(name, text.rstrip(",;|"))[:-1]]
    names = [str(name).strip() for name in listed]
    if "" in names:
        raise OptionError(key, f"action {names.index('')} has no name")
    return names


def _parse_actions(cell: Any) -> np.ndarray:
    try:
        actions = np.array(_items(cell), dtype=float)
    except (ValueError, TypeError, OverflowError):
        actions = np.empty(0)
    if (
        actions.ndim != 1
        or not actions.size
        or not ((actions >= 0) & (actions < MAX_ACTIONS)).all()
        or any(actions % 1)
    ):
        raise InputError(f"'actions' must list whole numbers from 0 to {MAX_ACTIONS - 1}, not {cell!r:.60}")
    return actions.astype(int)


def _parse_observations(cell: Any) -> np.ndarray:
    try:
        states = np.array(loads(cell) if isinstance(cell, str) else cell, dtype=np.float32)
    except (JSONDecodeError, ValueError, TypeError, OverflowError):
        states = np.empty(0, np.float32)
    if states.ndim < 2 or not states.size or not np.isfinite(states).all():
        raise InputError("'observations' must be a list of equally long lists of finite numbers, one for each step")
    if states[0].size > MAX_OBSERVATION_SIZE:
        raise InputError(f"an observation has {states[0].size} numbers; the limit is {MAX_OBSERVATION_SIZE}")
    return states.reshape(len(states), -1)


def split_clips(clips: Sequence[Clip], seed: int) -> tuple[list[Clip], list[Clip]]:
    """Training and held-out clips: as the rows say, or else by whole groups, because clips of one group overlap."""
    unmarked = [clip for clip in clips if clip.held_out is None]
    if 0 < len(unmarked) < len(clips):
        raise InputError(f"{unmarked[0].where}: the row has no 'split', though other rows do")
    if any(clip.held_out for clip in clips):
        return [clip for clip in clips if not clip.held_out], [clip for clip in clips if clip.held_out]
    groups = sorted({clip.group for clip in clips})
    if len(groups) < 2:
        raise InputError("every row is in one 'group', so none can be held out; give a 'split' or more groups")
    order = np.random.default_rng(seed).permutation(len(groups))
    held_out = {groups[index] for index in order[: max(1, round(HELD_OUT_SHARE * len(groups)))]}
    return [clip for clip in clips if clip.group not in held_out], [clip for clip in clips if clip.group in held_out]


def name_actions(clips: Sequence[Clip], given: str | None) -> list[str]:
    """From `given` (`atari`, a count or names), or the rows. Unnamed actions that reach 12 to 17 are Atari's."""
    largest = [(int(clip.actions.max()), clip.where) for clip in clips if clip.actions is not None]
    top, where = max(largest, key=lambda pair: pair[0])
    named = [clip for clip in clips if clip.action_names]
    if given is not None:
        names = _given_names(given)
    elif named:
        names = named[0].action_names or []
        if other := next((clip for clip in named if clip.action_names != names), None):
            raise InputError(f"{other.where}: 'action_names' differ from those at {named[0].where}")
    else:
        names = list(ATARI_ACTIONS) if 12 <= top < len(ATARI_ACTIONS) else numbered_actions(top + 1)
    if top >= len(names):
        raise InputError(f"{where}: action {top} is outside the {len(names)} actions {', '.join(names)}")
    return names


def _given_names(given: str) -> list[str]:
    if given.strip().lower() == "atari":
        return list(ATARI_ACTIONS)
    if given.strip().isdecimal() and int(given) <= MAX_ACTIONS:
        return numbered_actions(int(given))
    names = _parse_names(given, "--actions")
    if len(names) < 2 or len({name.casefold() for name in names}) < len(names):
        raise OptionError("--actions", f"expected atari, a count up to {MAX_ACTIONS} or different names, not {given!r}")
    return names
