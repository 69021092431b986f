"""Short tasks in Montezuma's Revenge: reach a place without losing a life.

A task file has one JSON object a line, with a start, a goal and sentences.
"""

from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.storage.records import read_records

FIRST_ROOM_TASKS = Path(__file__).with_name("montezuma_first_room.jsonl")
FORMAT = 1
RAM_SIZE = 128
ROOM, X, Y, SPARE_LIVES = 3, 42, 43, 58  # addresses in the console's RAM
ACTIONS = ("NOOP", "FIRE", "UP", "RIGHT", "LEFT", "DOWN", "RIGHTFIRE", "LEFTFIRE")
SETTLING_FRAMES = 20  # the picture and the sprites need a moment to follow RAM that was written from outside

Byte = Annotated[int, Field(ge=0, le=255)]


class Place(BaseModel):
    """Where the player stands."""

    model_config = ConfigDict(extra="forbid")
    room: Byte
    x: Byte
    y: Byte


class Goal(Place):
    """A place to reach within `tolerance`, and perhaps an address of the RAM that must be set by then."""

    tolerance: Byte = 5
    ram_nonzero: Annotated[int, Field(ge=0, lt=RAM_SIZE)] | None = None

    def is_met(self, ram: np.ndarray) -> bool:
        distance = max(abs(int(ram[X]) - self.x), abs(int(ram[Y]) - self.y))
        arrived = ram[ROOM] == self.room and distance <= self.tolerance
        return bool(arrived and (self.ram_nonzero is None or ram[self.ram_nonzero]))


class TaskSpec(BaseModel):
    """One line of a task file."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    format: int = FORMAT
    task: str
    start: Place
    goal: Goal
    descriptions: list[str] = Field(min_length=1)
    start_ram: list[Byte] | None = Field(None, min_length=RAM_SIZE, max_length=RAM_SIZE)
    checkpoint: str | None = None  # where `start_ram` came from


def read_tasks(path: str | Path = FIRST_ROOM_TASKS) -> dict[str, TaskSpec]:
    """Read a task file's tasks, by name."""
    tasks: dict[str, TaskSpec] = {}
    for line, row in read_records(path, ["task"]):
        if row.get("format", FORMAT) != FORMAT:
            raise InputError(f"{path}:{line}: task format {row['format']!r}; this version of sb3-ext reads {FORMAT}")
        try:
            task = TaskSpec.model_validate(row)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{path}:{line}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
        if task.task in tasks:
            raise InputError(f"{path}:{line}: task {task.task!r} is defined twice")
        if task.start_ram is None and task.start.room != 1:
            raise InputError(f"{path}:{line}: a start outside the first room (room 1) needs 'start_ram'")
        tasks[task.task] = task
    return tasks


def find_task(path: str | Path, name: str | int | None) -> TaskSpec:
    """Find the task called `name`, or the file's first."""
    tasks = read_tasks(path)
    if name is None and tasks:
        return next(iter(tasks.values()))
    if str(name) not in tasks:
        raise InputError(f"{path} has no task {name!r}; it has {', '.join(tasks)}.{did_you_mean(str(name), tasks)}")
    return tasks[str(name)]


class MontezumaTask(gymnasium.Env):
    """One task as an env, which pays 1 at the goal and nothing else. The goal and a lost life both end the episode.

    :param task: A name in `task_file`; by default its first.
    :param description: Which of the task's sentences the attribute `mission` holds.
    :param obs_type: `ram` (the bytes over 255, then x and y scaled to about [-1, 1]), `rgb` or `grayscale`.
    :param repeat_action_probability: The chance, each frame, that the previous action sticks.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        task: str | int | None = None,
        task_file: str | Path = FIRST_ROOM_TASKS,
        description: int = 0,
        obs_type: str = "ram",
        frameskip: int = 4,
        repeat_action_probability: float = 0.25,
        max_steps: int = 300,
        render_mode: str | None = None,
    ) -> None:
        self.task = find_task(task_file, task)
        for key, is_valid, expected in [
            ("description", description in range(len(self.task.descriptions)), "the index of a task's sentence"),
            ("obs_type", obs_type in ("ram", "rgb", "grayscale"), "ram, rgb or grayscale"),
            ("frameskip", frameskip >= 1, "at least 1"),
            ("repeat_action_probability", 0 <= repeat_action_probability < 1, "at least 0 and below 1"),
            ("max_steps", max_steps >= 1, "at least 1"),
        ]:
            if not is_valid:
                raise OptionError(key, f"must be {expected}")
        self.mission = self.task.descriptions[description]
        self.obs_type = obs_type
        self.frameskip = frameskip
        self.repeat_action_probability = repeat_action_probability
        self.max_steps = max_steps
        self.render_mode = render_mode

        self._emulator, self._joystick = _load_game()
        self._start = self._prepare_start()
        self._spare_lives = self._emulator.getRAM()[SPARE_LIVES]
        self._held_action = self._steps = 0
        self.action_space = spaces.Discrete(len(ACTIONS))
        if obs_type == "ram":
            self.observation_space = spaces.Box(-4, 4, (RAM_SIZE + 2,), np.float32)
        else:
            self.observation_space = spaces.Box(0, 255, self._observe().shape, np.uint8)

    def get_action_meanings(self) -> list[str]:
        return list(ACTIONS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._emulator.restoreState(self._start)
        self._held_action = self._steps = 0
        self._emulator.act(self._joystick[0])  # a snapshot holds no picture
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, bool]]:
        # Actions stick by our generator, not the emulator's, so that `np_random` and the actions fix an episode.
        for draw in self.np_random.random(self.frameskip).tolist():
            if draw >= self.repeat_action_probability:
                self._held_action = int(action)
            self._emulator.act(self._joystick[self._held_action])
        self._steps += 1
        ram = self._emulator.getRAM()
        died = bool(ram[SPARE_LIVES] < self._spare_lives) or self._emulator.game_over()
        succeeded = not died and self.task.goal.is_met(ram)
        terminated, truncated = died or succeeded, self._steps >= self.max_steps
        info = {"is_success": succeeded} if terminated or truncated else {}
        return self._observe(), float(succeeded), terminated, truncated, info

    def render(self) -> Any:
        return self._emulator.getScreenRGB()

    def _prepare_start(self) -> object:
        start = self.task.start
        self._emulator.reset_game()
        for address, value in enumerate(self.task.start_ram) if self.task.start_ram else [(X, start.x), (Y, start.y)]:
            self._emulator.setRAM(address, value)
        for _ in range(SETTLING_FRAMES):
            self._emulator.act(self._joystick[0])
        return self._emulator.cloneState()

    def _observe(self) -> np.ndarray:
        if self.obs_type == "rgb":
            return self._emulator.getScreenRGB()
        if self.obs_type == "grayscale":
            return self._emulator.getScreenGrayscale()[..., None]
        ram = self._emulator.getRAM()
        position = [(int(ram[X]) - 77) / 77, (int(ram[Y]) - 195) / 60]
        return np.concatenate([ram / 255, position], dtype=np.float32)


def _load_game() -> tuple[Any, list[object]]:
    try:
        from ale_py import Action, ALEInterface, LoggerMode, roms
    except ImportError as error:
        raise InputError("Montezuma's Revenge needs the emulator: pip install 'sb3-ext[atari]'") from error
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.setInt("random_seed", 0)
    emulator.loadROM(str(roms.get_rom_path("montezuma_revenge")))
    return emulator, [getattr(Action, name) for name in ACTIONS]
