"""What the fused engine can run. Each check raises `Unsupported` with the part that it cannot."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ext.engine.optimizing import UNUSUAL_ADAM_SETTINGS
from sb3_ext.engine.watch import global_hooks, has_step_hooks, module_hooks, parameter_hooks
from sb3_ext.networks.layers import Dense, Stack
from sb3_ext.rules.overrides import replaced_methods

PLAIN_LAYERS = (FlattenExtractor, nn.Flatten, nn.Sequential, nn.ModuleList, Stack, nn.Linear, Dense, nn.ReLU, nn.Tanh)


class Unsupported(Exception):
    """The message completes "the fused engine does not support ..."."""


def require(condition: object, part: str) -> None:
    if not condition:
        raise Unsupported(part)


@contextmanager
def _reading_torch_internals() -> Iterator[None]:
    """Torch keeps hooks in private attributes. Where those have moved, hooks cannot be ruled out."""
    try:
        yield
    except AttributeError as error:
        raise Unsupported(f"torch {torch.__version__} ({error})") from error


def check_methods(holder: Any, where: str) -> None:
    replaced = replaced_methods(holder)
    require(not replaced, f"the replaced method {', '.join(replaced)} of {where}")


def check_observations(space: spaces.Space) -> None:
    require(not is_image_space(space), "image observations")
    is_vector = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    require(is_vector, f"{type(space).__name__} observations")


@_reading_torch_internals()
def check_modules(root: nn.Module, known: Collection[type]) -> None:
    """Every module is exactly a layer that has a kernel or one of `known`, in float32 on the CPU, and unhooked."""
    require(not any(global_hooks()), "hooks on all modules")
    for name, module in root.named_modules():
        kind = type(module)
        where = f"{kind.__name__} ({name})" if name else kind.__name__
        require(kind in PLAIN_LAYERS or kind in known, f"the module {where}")
        require(not any(module_hooks(module)), f"the hook on {where}")
        check_methods(module, where)
        require(module._compiled_call_impl is None, f"the compiled module {where}")
    for name, parameter in root.named_parameters():
        require(parameter.is_cpu, f"the device {parameter.device.type}")
        require(parameter.dtype is torch.float32, f"{parameter.dtype} weights ({name})")
        require(not parameter.is_shared(), f"weights in shared memory ({name})")
    require(len([*root.parameters()]) == len([*root.named_parameters(remove_duplicate=False)]), "tied weights")


@_reading_torch_internals()
def check_learning(optimizer: Any, named_parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Plain Adam trains exactly these parameters."""
    require(type(optimizer) is torch.optim.Adam, f"the optimizer {type(optimizer).__name__}")
    require(not has_step_hooks(optimizer), "hooks on the optimizer")
    for setting in UNUSUAL_ADAM_SETTINGS:
        require(not any(group.get(setting) for group in optimizer.param_groups), f"Adam's {setting}")
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in named_parameters:
        require(parameter.requires_grad and parameter in trained, f"the frozen parameter {name}")
        require(not any(parameter_hooks(parameter)), f"the hook on the parameter {name}")
        trained.remove(parameter)
    require(not trained, "an optimizer with parameters from outside the network")
