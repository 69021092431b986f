"""Getting networks into another process, and their weights after them.

Torch's shared memory has no name on Linux, so it is gone with the last process that holds it.
"""

import io
import time
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn


def packed(modules: Any) -> bytes:
    """By value, with classes that only the parent can import."""
    contents = io.BytesIO()
    torch.save(modules, contents, pickle_module=cloudpickle)
    return contents.getvalue()


def unpacked(contents: bytes) -> Any:
    return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=False)


def saved_tensors(networks: Iterable[nn.Module]) -> list[Tensor]:
    """Weights and statistics, but not noise, which each process draws for itself."""
    return [tensor for network in networks for tensor in network.state_dict(keep_vars=True).values()]


class SharedWeights:
    """One process posts a network's weights and others copy them. With no lock, a killed reader blocks nobody."""

    def __init__(self, network: nn.Module) -> None:
        self._tensors = [tensor.detach().to("cpu", copy=True).share_memory_() for tensor in saved_tensors([network])]
        self._version = torch.zeros((), dtype=torch.int64).share_memory_()  # odd while it is being written
        self._seen = -1

    @torch.no_grad()
    def post(self, network: nn.Module) -> None:
        self._version += 1
        for shared, own in zip(self._tensors, saved_tensors([network]), strict=True):
            shared.copy_(own)
        self._version += 1

    @torch.no_grad()
    def refresh(self, network: nn.Module) -> None:
        while (version := int(self._version)) != self._seen:
            if version % 2:
                time.sleep(1e-4)
                continue
            for own, shared in zip(saved_tensors([network]), self._tensors, strict=True):
                own.copy_(shared)
            self._seen = version  # and round again if it has changed meanwhile
