"""Hogwild (Niu et al., 2011): processes that update one set of weights, and one optimizer state, without locks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ext.engine.q_engine import QObjective, UpdateDetails
from sb3_ext.engine.support import Watch
from sb3_ext.engine.torch_q import TorchQEngine
from sb3_ext.errors import NonFiniteError, WorkerError
from sb3_ext.parallel.modes import HogwildMode
from sb3_ext.parallel.sharing import packed, saved_tensors, unpacked
from sb3_ext.processes.workers import DEFAULT_TIMEOUT, Workers
from sb3_ext.replay.batch import Batch


class HogwildEngine:
    """Acts here, and hands each batch to a learner that is free. Until `is_enabled`, it is the torch engine.

    `targets` are all the networks that may be bootstrapped from, in the order in which `update` is given them.
    """

    name = "torch"

    def __init__(self, policy: DQNPolicy, targets: Sequence[nn.Module], mode: HogwildMode) -> None:
        self._policy, self._targets, self._mode = policy, list(targets), mode
        self._here = TorchQEngine(policy)
        self.needs_modes, self.is_enabled = self._here.needs_modes, False
        self._learners: Workers | None = None
        self._busy_with: dict[int, np.ndarray | None] = {}  # each busy learner's replay indices
        self._finished: list[tuple[np.ndarray | None, UpdateDetails]] = []
        self._loss = 0.0
        self._details: UpdateDetails | None = None
        self._failure: Exception | None = None

    def can_act(self) -> bool:
        return True

    def can_train(self) -> bool:
        return self._here.can_train()

    def q_values(self, observations: Any, noisy: bool) -> np.ndarray:
        return self._here.q_values(observations, noisy)

    def details(self) -> UpdateDetails | None:
        return self._details

    def take_finished(self) -> list[tuple[np.ndarray | None, UpdateDetails]]:
        """The replay indices and the details of each update that has ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def update(self, batch: Batch, targets: Sequence[nn.Module], objective: QObjective) -> float:
        """Returns the loss of the last update that has ended."""
        if self._failure or (self._learners and not self._still_shares()):
            self.finish()
        if self._learners is None:
            self._record(batch.indices, float(self._here.update(batch, targets, objective)), self._here.details())
            if self.is_enabled:  # only now has the optimizer a state to share
                self._start()
            return self._loss
        self._collect(block=len(self._busy_with) == len(self._learners))
        learner = next(index for index in range(len(self._learners)) if index not in self._busy_with)
        settings = [group | {"params": None} for group in self._policy.optimizer.param_groups]
        self._learners.send(learner, _Learner.update, batch.to_arrays(), len(targets), objective, settings)
        self._busy_with[learner] = batch.indices
        return self._loss

    def _still_shares(self) -> bool:
        """Not after `set_parameters`, or once weights have been frozen or thawed."""
        same_state = self._policy.optimizer.state is self._shared_state
        return same_state and self._sharing.is_unchanged() and self._trainable() == self._were_trainable

    def _trainable(self) -> list[bool]:
        return [weights.requires_grad for group in self._policy.optimizer.param_groups for weights in group["params"]]

    def wait(self) -> None:
        """For the weights to stand still. A failure is kept for `finish`, so that a save can go on."""
        try:
            while self._busy_with:
                self._collect(block=True)
        except (WorkerError, NonFiniteError) as failure:
            self._failure = failure

    def finish(self) -> None:
        self.wait()
        failure = self._failure
        self.close()
        if failure:
            raise failure

    def close(self) -> None:
        if self._learners:
            self._learners.close()
        self._learners, self._busy_with, self._failure = None, {}, None

    def _start(self) -> None:
        modules, count = (self._policy, self._targets), self._mode.learners
        makers = [partial(_Learner, packed(modules), int(np.random.randint(2**31))) for _ in range(count)]
        threads = max(torch.get_num_threads() // count, 1)
        self._learners = Workers(makers, "learner", self._mode.timeout or DEFAULT_TIMEOUT, threads)
        tensors = _trained_tensors(*modules)
        _move_to_shared_memory(tensors, [self._policy.q_net, *self._targets])
        self._learners.call_all(_Learner.share, [([tensor.data for tensor in tensors],)] * count)
        self._sharing, self._shared_state = Watch([], tensors), self._policy.optimizer.state
        self._here, self._were_trainable = TorchQEngine(self._policy), self._trainable()

    def _collect(self, block: bool) -> None:
        assert self._learners is not None
        try:
            for learner in self._learners.ready(block):
                self._record(self._busy_with.pop(learner), *self._learners.receive(learner))
        finally:
            if self._learners.is_closed:
                self.close()

    def _record(self, indices: np.ndarray | None, loss: float, details: UpdateDetails | None) -> None:
        assert details is not None
        self._loss, self._details = loss, details
        self._finished.append((indices, details))


def _trained_tensors(policy: DQNPolicy, targets: Sequence[nn.Module]) -> list[Tensor]:
    optimizer = policy.optimizer
    states = [optimizer.state.get(parameter, {}) for group in optimizer.param_groups for parameter in group["params"]]
    moments = [value for state in states for value in state.values() if torch.is_tensor(value)]
    return [*saved_tensors([policy.q_net, *targets]), *moments]


def _move_to_shared_memory(tensors: list[Tensor], networks: Sequence[nn.Module]) -> None:
    """As copies, since NumPy may view the old memory. But SB3 updates batch norm's target through views of its own."""
    viewed = [statistic for network in networks for statistic in get_parameters_by_name(network, ["running_"])]
    moved_in_place = {statistic.share_memory_().data_ptr() for statistic in viewed}
    for tensor in tensors:
        if tensor.data_ptr() not in moved_in_place:
            tensor.data = tensor.data.clone().share_memory_()


class _Learner:
    """Lives in a worker."""

    def __init__(self, modules: bytes, seed: int) -> None:
        self._policy, self._targets = unpacked(modules)
        self._policy.set_training_mode(True)
        self._engine = TorchQEngine(self._policy)
        torch.manual_seed(seed)

    def share(self, tensors: list[Tensor]) -> None:
        for own, shared in zip(_trained_tensors(self._policy, self._targets), tensors, strict=True):
            own.data = shared

    def update(
        self, batch: Batch, n_targets: int, objective: QObjective, settings: list[dict[str, Any]]
    ) -> tuple[float, Any]:
        """A schedule or a callback may have changed the optimizer's `settings`."""
        for group, own in zip(self._policy.optimizer.param_groups, settings, strict=True):
            group.update(own, params=group["params"])
        return float(self._engine.update(batch, self._targets[:n_targets], objective)), self._engine.details()

    def close(self) -> None:
        pass
