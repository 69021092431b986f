"""Torch's weights and optimizer state, moved into flat arrays that torch and the kernels then share."""

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_ext.engine.kernels.adam import GROUP, TENSOR, AdamState
from sb3_ext.engine.kernels.simd import WIDTH
from sb3_ext.engine.optimizing import UNUSUAL_ADAM_SETTINGS
from sb3_ext.engine.watch import Watch, has_step_hooks

_CACHE_LINE = 16  # in floats
_learns, _gradient = attrgetter("requires_grad"), attrgetter("grad")


def round_up(count: int, multiple: int = WIDTH) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(*shape: int) -> np.ndarray:
    size = int(np.prod(shape))
    memory = np.zeros(size + _CACHE_LINE, np.float32)
    start = -(memory.ctypes.data // memory.itemsize) % _CACHE_LINE
    return memory[start : start + size].reshape(shape)


class FlatLayout:
    """Where each of a network's tensors starts in a flat array. Each is padded to whole vectors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.starts, self.size = [], 0
        for tensor in tensors:
            self.starts.append(self.size)
            self.size += round_up(tensor.numel(), _CACHE_LINE)
        self._start_of = dict(zip(tensors, self.starts, strict=True))

    def start(self, tensor: Tensor) -> int:
        return self._start_of[tensor]

    def view(self, flat: np.ndarray, like: Tensor, start: int | None = None) -> Tensor:
        start = self.start(like) if start is None else start
        return torch.from_numpy(flat[start : start + like.numel()].reshape(like.shape))

    def move_in(self, tensors: Sequence[Tensor], flat: np.ndarray) -> None:
        """Make `tensors`, shaped as those of the layout, live in `flat`. They stay the same objects."""
        for tensor, start in zip(tensors, self.starts, strict=True):
            tensor.data = self.view(flat, tensor, start).copy_(tensor.detach())


class FlatAdam:
    def __init__(self, optimizer: torch.optim.Optimizer, layout: FlatLayout, gradients: np.ndarray) -> None:
        self._optimizer, self._layout = optimizer, layout
        grouped = [(p, index) for index, group in enumerate(optimizer.param_groups) for p in group["params"]]
        self._parameters = [parameter for parameter, _ in grouped]
        self._gradients = [layout.view(gradients, parameter) for parameter in self._parameters]
        self._structure = self._read_structure()
        self._state = AdamState(
            tensors=np.array([(layout.start(p), round_up(p.numel()) // WIDTH, group) for p, group in grouped], TENSOR),
            groups=np.zeros(len(optimizer.param_groups), GROUP),
            steps=np.zeros(len(grouped), np.float32),
            moments=aligned_zeros(2, layout.size),
        )
        self._settings: list[tuple[Any, ...]] = []
        self._taken: object = None
        self._watch = Watch([])

    def _read_structure(self) -> list[Any]:
        optimizer = self._optimizer
        groups = [(len(group["params"]), *map(group.get, UNUSUAL_ADAM_SETTINGS)) for group in optimizer.param_groups]
        return [groups, has_step_hooks(optimizer), *map(_learns, self._parameters)]

    def still_applies(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether `optimizer` is the one that was checked, and has not been changed but for its numbers."""
        has_gradients = all(map(is_, map(_gradient, self._parameters), self._gradients))  # not after `zero_grad`
        if not (has_gradients and self._watch.is_unchanged()):
            self._taken = None
        return optimizer is self._optimizer and self._read_structure() == self._structure

    def _take_over(self) -> None:
        """Make the optimizer's state live in our arrays."""
        state = self._optimizer.state
        for index, parameter in enumerate(self._parameters):
            views = {
                "step": torch.from_numpy(self._state.steps[index : index + 1].reshape(())),
                "exp_avg": self._layout.view(self._state.moments[0], parameter),
                "exp_avg_sq": self._layout.view(self._state.moments[1], parameter),
            }
            stored = state[parameter]
            state[parameter] = {name: view.copy_(torch.as_tensor(stored.get(name, 0))) for name, view in views.items()}
            parameter.grad = self._gradients[index]
        self._taken, self._watch = state, Watch([state, *state.values()])

    def current(self) -> AdamState:
        """With the settings and the state that the optimizer has now."""
        if self._taken is not self._optimizer.state:
            self._take_over()
        settings = [(g["lr"], *g["betas"], g["eps"], g["weight_decay"]) for g in self._optimizer.param_groups]
        if settings != self._settings:
            self._settings = [tuple(map(float, group)) for group in settings]
            self._state.groups[:] = self._settings
        return self._state
