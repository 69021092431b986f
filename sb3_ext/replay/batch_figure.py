"""A sampled batch as one figure: a row for each transition, with its observation and the next side by side."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, OffsetBox, OffsetImage, TextArea, VPacker
from matplotlib.transforms import Bbox
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from sb3_ext.networks.small_cnn import has_channels_first
from sb3_ext.storage.files import atomic_write

_BACKGROUND = "#d7e4f5"  # tinted, to show the edges of white and of black frames
_DPI = 72  # at which Matplotlib's points are pixels
_LEAST_SIDE, _GAP, _MARGIN = 80, 4, 16
_MOST_NUMBERS, _LINE_LENGTH = 32, 56

Values = torch.Tensor | np.ndarray


def save_batch_figure(samples: ReplayBufferSamples | DictReplayBufferSamples, path: str | Path) -> None:
    """Save as a PNG what the `sample` of any SB3 replay buffer returned."""
    actions, rewards, terminals = (_array(each) for each in (samples.actions, samples.rewards, samples.dones))
    facts = [
        _text(f"action {_numbers(action)}\nreward {_numbers(reward)}\nterminal {'yes' if terminal.any() else 'no'}")
        for action, reward, terminal in zip(actions, rewards, terminals, strict=True)
    ]
    now, then = _by_key(samples.observations), _by_key(samples.next_observations)
    parts = [_cells(key, np.concatenate([now[key], then[key]])) for key in now]  # together, to share one scale
    both = [VPacker(sep=_GAP, align="left", children=list(cells)) for cells in zip(*parts, strict=True)]
    header = [_text(title) for title in ("observation", " ", "next observation")]
    with warnings.catch_warnings(action="ignore", category=UserWarning), atomic_write(path) as file:  # missing glyphs
        _grid([header, *zip(both[: len(facts)], facts, both[len(facts) :], strict=True)]).print_png(file)


def _array(values: Values) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _by_key(observations: Values | Mapping[str, Values]) -> dict[str, np.ndarray]:
    parts = observations if isinstance(observations, Mapping) else {"": observations}
    return {key: _array(part) for key, part in parts.items()}


def _cells(key: str, batch: np.ndarray) -> list[OffsetBox]:
    """Show each observation of a batch as its frames, oldest first, or else as its numbers."""
    if not 3 <= batch.ndim <= 5:
        return [_text(f"{key} {_numbers(values)}".strip()) for values in batch]
    return [HPacker(sep=_GAP, children=[_image(frame) for frame in frames]) for frames in _frames(batch)]


def _frames(batch: np.ndarray) -> np.ndarray:
    """Convert images to [batch, frames, height, width] of bytes, with a last axis of 3 if they are in colour."""
    is_picture = batch.dtype == np.uint8 and batch.max() > 31  # a grid's codes would all look black
    if not is_picture:
        values = np.nan_to_num(batch.astype(np.float64))
        batch = ((values - values.min()) * 255 / (np.ptp(values) or 1)).round().astype(np.uint8)
    if batch.ndim == 3:
        return batch[:, None]
    stacks = batch if batch.ndim == 5 else batch[:, None]
    stacks = stacks if has_channels_first(stacks.shape[2:]) else np.moveaxis(stacks, -1, 2)
    size, sides = len(batch), stacks.shape[3:]
    if is_picture and stacks.shape[2] % 3 == 0:
        return np.moveaxis(stacks.reshape(size, -1, 3, *sides), 2, -1)
    return stacks.reshape(size, -1, *sides)


def _image(frame: np.ndarray) -> OffsetBox:
    rgb = frame if frame.ndim == 3 else np.dstack([frame] * 3)
    return OffsetImage(rgb, zoom=-(-_LEAST_SIDE // max(frame.shape[:2])), interpolation="nearest", origin="upper")


def _numbers(values: np.ndarray) -> str:
    shown = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values.ravel().tolist()]
    rest = f" and {len(shown) - _MOST_NUMBERS} more" if len(shown) > _MOST_NUMBERS else ""
    return textwrap.fill("  ".join(shown[:_MOST_NUMBERS]) + rest, _LINE_LENGTH, break_on_hyphens=False)


def _text(text: str) -> OffsetBox:
    return TextArea(text, textprops={"size": 13, "color": "0.08", "parse_math": False, "usetex": False})


def _grid(rows: Sequence[Sequence[OffsetBox]]) -> FigureCanvasAgg:
    """Make a canvas that just holds the cells. Each starts at a whole pixel, so that frames are not resampled."""
    canvas = FigureCanvasAgg(figure := Figure(dpi=_DPI, facecolor=_BACKGROUND))
    figure.set_layout_engine("none")
    anchored = partial(AnchoredOffsetbox, "upper left", pad=0, borderpad=0, frameon=False, bbox_to_anchor=(0, 0))
    boxes = [[anchored(child=cell) for cell in row] for row in rows]
    sizes = np.ceil([[figure.add_artist(box).get_window_extent().size for box in row] for row in boxes]) + _MARGIN
    lefts, tops = (np.cumsum([_MARGIN, *steps]) for steps in (sizes[..., 0].max(axis=0), sizes[..., 1].max(axis=1)))
    figure.set_size_inches(lefts[-1] / _DPI, tops[-1] / _DPI)
    for row, top in zip(boxes, tops, strict=False):
        for box, left in zip(row, lefts, strict=False):
            box.set_bbox_to_anchor(Bbox.from_bounds(left, tops[-1] - top, 0, 0))
    return canvas
