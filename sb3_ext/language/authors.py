"""The files of LEARN's authors (github.com/prasoongoyal/rl-learn) as our data and task files."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.envs.montezuma import RAM_SIZE, ROOM, Goal, Place, TaskSpec, X, Y
from sb3_ext.errors import InputError
from sb3_ext.storage.records import numbered_lines, read_text

FRAMES_PER_CLIP_NUMBER = 50
_ANNOTATION = re.compile(r"(\d+)/(\d{1,9})-(\d{1,9})\.mp4(?:\s+(.*))?", re.IGNORECASE)
_ACTION_LABELS = re.compile(r"(\d+)/clip_(\d{1,9})\.mp4((?:\s+\d\d?)+)", re.IGNORECASE)
_RAM_MARK, _RAM_OFFSET = b"M6532", 9


@cache
def _facts() -> dict[str, Any]:
    """What the authors keep in code and not in their data: the split by room and the goals."""
    return json.loads(Path(__file__).with_name("authors_facts.json").read_text())


def import_clips(folder: Path) -> tuple[list[dict[str, Any]], int]:
    """Rows for `language train`, and how many sentences were left out: blank, without actions or across two rooms."""
    actions = {
        (game, int(number) * FRAMES_PER_CLIP_NUMBER): list(map(int, listed.split()))
        for game, number, listed in _read(folder, "action_labels.txt", _ACTION_LABELS, "GAME/clip_N.mp4 and actions")
    }
    annotations = list(_read(folder, "annotations.txt", _ANNOTATION, "GAME/FIRST-LAST.mp4, a tab and a sentence"))
    rows = []
    for game, first, last, text in annotations:
        split, taken = _split_of(game, int(first), int(last)), actions.get((game, int(first)))
        if split and taken and re.search(r"[^\W_]", text):
            rows.append({"text": text, "split": split, "group": game, "clip": f"{game}/{first}", "actions": taken})
    return rows, len(annotations) - len(rows)


def import_tasks(folder: Path) -> list[TaskSpec]:
    """The paper's tasks whose start states are in `folder`."""
    tasks = []
    for number, task in enumerate(_facts()["tasks"], 1):
        if path := _find(folder, f"ckpt-{task['checkpoint']}.npy"):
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


def _find(folder: Path, name: str) -> Path | None:
    """In the folder itself, or where a clone of the authors' repository keeps it."""
    return next(
        (path for place in ("", "data", "rl/game_state_ckpts") if (path := folder / place / name).is_file()), None
    )


def _read(folder: Path, name: str, pattern: re.Pattern[str], expected: str) -> Iterator[tuple[str, ...]]:
    path = _find(folder, name)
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
    """Today's emulator rejects these snapshots, but the console's RAM can be read out of them."""
    data = path.read_bytes()
    try:
        ram = np.frombuffer(data, "<i4", RAM_SIZE, offset=data.index(_RAM_MARK) + _RAM_OFFSET)
        return list(bytes(ram.tolist()))
    except ValueError as error:
        raise InputError(f"{path} is not one of the authors' emulator snapshots") from error
