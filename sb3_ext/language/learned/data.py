"""Training data: sentences with the actions, and perhaps the observations, that they describe."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.envs.montezuma import RAM_SIZE, ROOM, Goal, Place, TaskSpec, X, Y
from sb3_ext.errors import InputError, OptionError
from sb3_ext.language.learned.models import MAX_OBSERVATION_SIZE
from sb3_ext.language.learned.trajectories import ATARI_ACTIONS, MAX_ACTIONS, numbered_actions
from sb3_ext.language.text import plain_sentence
from sb3_ext.storage.records import numbered_lines, read_records, read_text

FORMAT = 1
HELD_OUT_SHARE = 0.2
_IS_HELD_OUT = {"train": False, "training": False, "valid": True, "validation": True, "val": True, "test": True}
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"]*)"|'([^']*)')(?!\w)""")


Row = dict[str, object]  # of a data file


@dataclass(eq=False)
class Clip:
    """One row of training data: a sentence and the piece of an episode that it describes."""

    where: str  # file and line
    sentence: str
    actions: np.ndarray | None
    observations: np.ndarray | None
    action_names: list[str] | None
    held_out: bool | None
    group: str
    clip: str  # rows that describe the same clip are never each other's negatives


def read_clips(paths: Iterable[str | Path]) -> list[Clip]:
    """Read the rows of JSON Lines or CSV files."""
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


def _parse_row(row: Row, where: str, index: int) -> Clip:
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


def _items(cell: object) -> object:
    """A list, from JSON or from a CSV cell that separates its items with spaces, commas or semicolons."""
    return re.findall(r"""[^\s,;|\[\]"']+""", cell) if isinstance(cell, str) else cell


def _parse_names(listed: str | list[object], key: str) -> list[str]:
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


def _parse_actions(cell: object) -> np.ndarray:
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


def _parse_observations(cell: object) -> np.ndarray:
    try:
        states = np.array(json.loads(cell) if isinstance(cell, str) else cell, dtype=np.float32)
    except (ValueError, TypeError, OverflowError):
        states = np.empty(0, np.float32)
    if states.ndim < 2 or not states.size or not np.isfinite(states).all():
        raise InputError("'observations' must be a list of equally long lists of finite numbers, one for each step")
    if states[0].size > MAX_OBSERVATION_SIZE:
        raise InputError(f"an observation has {states[0].size} numbers; the limit is {MAX_OBSERVATION_SIZE}")
    return states.reshape(len(states), -1)


def split_clips(clips: Sequence[Clip], seed: int) -> tuple[list[Clip], list[Clip]]:
    """Split into training and held-out clips: as the rows say, or by whole groups, since a group's clips overlap."""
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
    """Name the actions from `given` (`atari`, a count or names) or the rows. Unnamed ones up to 12-17 are Atari's."""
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


# The files of LEARN's authors (github.com/prasoongoyal/rl-learn), as our rows and tasks

FRAMES_PER_CLIP_NUMBER = 50
_ANNOTATION = re.compile(r"(\d+)/(\d{1,9})-(\d{1,9})\.mp4(?:\s+(.*))?", re.IGNORECASE)
_ACTION_LABELS = re.compile(r"(\d+)/clip_(\d{1,9})\.mp4((?:\s+\d\d?)+)", re.IGNORECASE)
_RAM_MARK, _RAM_OFFSET = b"M6532", 9


@cache
def _facts() -> dict[str, Any]:
    """What the authors keep in code and not in their data: the split by room and the goals."""
    return json.loads(Path(__file__).with_name("authors_facts.json").read_text())


def import_clips(folder: Path) -> tuple[list[Row], int]:
    """Read the authors' clips as rows, and count the sentences left out: blank, without actions or across two rooms."""
    actions = {
        (game, int(number) * FRAMES_PER_CLIP_NUMBER): list(map(int, listed.split()))
        for game, number, listed in _read_lines(
            folder, "action_labels.txt", _ACTION_LABELS, "GAME/clip_N.mp4 and actions"
        )
    }
    annotations = list(_read_lines(folder, "annotations.txt", _ANNOTATION, "GAME/FIRST-LAST.mp4, a tab and a sentence"))
    rows: list[Row] = []
    for game, first, last, text in annotations:
        split, taken = _split_of(game, int(first), int(last)), actions.get((game, int(first)))
        if split and taken and re.search(r"[^\W_]", text):
            rows.append({"text": text, "split": split, "group": game, "clip": f"{game}/{first}", "actions": taken})
    return rows, len(annotations) - len(rows)


def import_tasks(folder: Path) -> list[TaskSpec]:
    """Read those of the paper's tasks whose start states are in `folder`."""
    tasks = []
    for number, task in enumerate(_facts()["tasks"], 1):
        if path := _find_file(folder, f"ckpt-{task['checkpoint']}.npy"):
            ram = _snapshot_ram(path)
            tasks.append(
                TaskSpec(
                    task=str(number),
                    start=Place(room=ram[ROOM], x=ram[X], y=ram[Y]),
                    goal=Goal(room=ram[ROOM], x=task["x"], y=task["y"], ram_nonzero=task.get("ram_nonzero")),
                    descriptions=[task["sentence"]],
                    start_ram=ram,
                    checkpoint=task["checkpoint"],
                )
            )
    return tasks


def _find_file(folder: Path, name: str) -> Path | None:
    """In the folder itself, or where a clone of the authors' repository keeps it."""
    return next(
        (path for place in ("", "data", "rl/game_state_ckpts") if (path := folder / place / name).is_file()), None
    )


def _read_lines(folder: Path, name: str, pattern: re.Pattern[str], expected: str) -> Iterator[tuple[str, ...]]:
    path = _find_file(folder, name)
    if path is None:
        raise InputError(f"{folder} has no {name}; the README of github.com/prasoongoyal/rl-learn says where to get it")
    for number, line in numbered_lines(read_text(path)):
        if not (match := pattern.fullmatch(line)):
            raise InputError(f"{path}:{number}: expected {expected}")
        yield match.groups("")


def _split_of(game: str, first: int, last: int) -> str | None:
    for split, key in [("valid", "held_out_frames"), ("train", "training_frames")]:
        if any(start <= first and last <= end for start, end in _facts()[key].get(game, [])):
            return split
    return None


def _snapshot_ram(path: Path) -> list[int]:
    """Read the console's RAM out of a snapshot, which today's emulator rejects."""
    data = path.read_bytes()
    try:
        ram = np.frombuffer(data, "<i4", RAM_SIZE, offset=data.index(_RAM_MARK) + _RAM_OFFSET)
        return list(bytes(ram.tolist()))
    except ValueError as error:
        raise InputError(f"{path} is not one of the authors' emulator snapshots") from error
