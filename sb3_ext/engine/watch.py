"""Noticing, in a few microseconds, that a callback has changed a model under the fused engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sb3_ext.rules.overrides import own_classes

_OPTIMIZERS = import_module("torch.optim.optimizer")  # which is no attribute of its package
_forward = attrgetter("forward")
_END = [object()]  # follows the watched objects, so that a change in their number is a change of object too


class Watch:
    """Remembers the objects in some mappings and where some tensors' data is, and that `has_hooks` was false."""

    def __init__(
        self,
        mappings: Sequence[Mapping[Any, Any]],
        tensors: Sequence[Tensor] = (),
        has_hooks: Callable[[], bool] = bool,
    ) -> None:
        self._views: list[Iterable[Any]] = [*(mapping.values() for mapping in mappings), _END]
        self._objects = list(chain(*self._views))
        self._tensors, self._addresses = tensors, list(map(Tensor.data_ptr, tensors))
        self._has_hooks, self._hooks_made = has_hooks, RemovableHandle.next_id

    def is_unchanged(self) -> bool:
        if self._hooks_made != RemovableHandle.next_id:  # torch numbers every hook, wherever it goes
            if self._has_hooks():
                return False
            self._hooks_made = RemovableHandle.next_id
        same_objects = all(map(is_, chain(*self._views), self._objects))
        return same_objects and list(map(Tensor.data_ptr, self._tensors)) == self._addresses


def module_hooks(module: nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def parameter_hooks(parameter: Tensor) -> list[Any]:
    return [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]


def has_step_hooks(optimizer: Any) -> bool:
    """Torch's learning-rate schedulers count, since they replace `step`."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    return bool(own or _OPTIMIZERS._global_optimizer_pre_hooks or _OPTIMIZERS._global_optimizer_post_hooks)


def global_hooks() -> list[Any]:
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return [getattr(nn.modules.module, f"_global_{name}") for name in names]


class NetworkWatch(Watch):
    """For replaced layers, parameters and methods, moved data and new hooks. Of `others`, only for their methods."""

    def __init__(self, networks: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        modules = [module for network in networks for module in network.modules()]
        contents = [mapping for module in modules for mapping in (module._modules, module._parameters) if mapping]
        parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]

        def has_hooks() -> bool:
            return any(chain(global_hooks(), *map(module_hooks, modules), *map(parameter_hooks, parameters)))

        super().__init__(contents, parameters, has_hooks)
        self._attributes = list(map(vars, [*modules, *others]))  # a method that is replaced on an object adds one
        self._n_attributes = sum(map(len, self._attributes))
        self._kinds = list(set(map(type, modules)))
        self._forwards = list(map(_forward, self._kinds))

    def is_unchanged(self) -> bool:
        return (
            sum(map(len, self._attributes)) == self._n_attributes
            and list(map(_forward, self._kinds)) == self._forwards
            and Watch.is_unchanged(self)
        )


def watch_classes(holders: Iterable[Any]) -> Watch:
    """For any method that is assigned to their classes. It takes too long to be asked on every step."""
    return Watch([vars(cls) for cls in own_classes(holders)])
