"""An env's frames as an MP4 or a GIF. No screen is needed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn, tile_images

from sb3_ext.errors import InputError
from sb3_ext.storage.atomic import atomic_write

SUFFIXES = (".mp4", ".gif")
_FASTEST_GIF = 50  # frames a second; viewers slow a faster one down to ten


class VecRecorder(VecEnvWrapper):
    def __init__(self, venv: VecEnv, writer: Any) -> None:
        super().__init__(venv)
        self._writer = writer

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._record()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._record()
        return result

    def _record(self) -> None:
        frames = [frame for frame in self.venv.get_images() if frame is not None]
        if not frames:
            raise InputError("this env draws no frames (render_mode 'rgb_array'), so it cannot be recorded")
        # Tasks differ in size, and H.264 needs even sides.
        height, width = (max(frame.shape[axis] + frame.shape[axis] % 2 for frame in frames) for axis in (0, 1))
        padded = [np.pad(each, ((0, height - each.shape[0]), (0, width - each.shape[1]), (0, 0))) for each in frames]
        self._writer.append_data(tile_images(padded))


@contextmanager
def recorded(env: VecEnv, path: Path, fps: float | None = None) -> Iterator[VecEnv]:
    """`env`, with every frame going to `path`. The file appears when the block ends, on Ctrl-C too."""
    rate: Any = fps or env.metadata.get("render_fps") or 30
    with TemporaryDirectory() as scratch, atomic_write(path) as destination:
        draft = Path(scratch, f"video{path.suffix.lower()}")
        interruption = None
        with _writer(draft, rate) as writer:
            try:
                yield VecRecorder(env, writer)
            except KeyboardInterrupt as error:
                interruption = error
        with draft.open("rb") as source:
            shutil.copyfileobj(source, destination)
    if interruption:
        raise interruption


def _writer(path: Path, fps: float) -> Any:
    try:
        import imageio.v2 as imageio

        if path.suffix == ".gif":
            return imageio.get_writer(path, duration=1000 / min(fps, _FASTEST_GIF), loop=0)
        return imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2)
    except ImportError as error:
        raise InputError("recording needs an extra: pip install 'sb3-ext[video]'") from error
