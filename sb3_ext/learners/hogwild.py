"""Hogwild (Niu et al., 2011): processes that update one set of weights, and one optimizer state, without locks."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ext.engine.support import Watch
from sb3_ext.errors import NonFiniteError, OptionError, WorkerError
from sb3_ext.learners.q import QLearner, QObjective, TorchQLearner, UpdateDetails
from sb3_ext.learners.replay import ReplaySource
from sb3_ext.processes.modes import HogwildMode
from sb3_ext.processes.sharing import packed, saved_tensors, unpacked
from sb3_ext.processes.workers import DEFAULT_TIMEOUT, Workers
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.storage import Observations


class HogwildLearner(QLearner[Batch[np.ndarray]]):
    """Acts in this process, and hands each batch to a worker that is free. Outside `learn` it updates here too.

    `targets` are all the networks that may be bootstrapped from, in the order in which `update` is given them.
    """

    def __init__(self, policy: DQNPolicy, targets: Sequence[nn.Module], mode: HogwildMode) -> None:
        super().__init__(policy)
        self._targets, self._mode, self._here = list(targets), mode, TorchQLearner(policy)
        self.needs_modes = self._here.needs_modes
        self._callback: BaseCallback | None = None  # of the `learn` that will stop the workers again
        self._workers: Workers | None = None
        self._busy_with: dict[int, np.ndarray | None] = {}  # each busy worker's replay indices
        self._finished: list[tuple[np.ndarray | None, UpdateDetails]] = []
        self._loss = 0.0
        self._details: UpdateDetails | None = None
        self._failure: Exception | None = None

    def can_train(self) -> bool:
        return self._here.can_train()

    def q_values(self, observations: Observations, tasks: np.ndarray, noisy: bool) -> np.ndarray:
        return self._here.q_values(observations, tasks, noisy)

    def prepare(self, batch: Batch) -> Batch[np.ndarray]:
        return batch.to_arrays()

    def update(self, batch: Batch[np.ndarray], targets: Sequence[nn.Module], objective: QObjective) -> float:
        """Begin an update, and return the loss of the last one that has ended."""
        try:
            if self._failure or (self._workers and not self._still_shares()):
                self.finish()
            if self._workers:
                self._hand_out(self._workers, batch, len(targets), objective)
            else:
                self._record(batch.indices, *_update(self._here, batch, targets, objective))
                if self._callback:  # only now has the optimizer a state to share
                    self._start_workers()
        except WorkerError:
            if self._callback:  # which has a Checkpointer save
                self._callback.on_training_end()
            raise
        return self._loss

    def details(self) -> UpdateDetails | None:
        return self._details

    def prioritize(self, replay: ReplaySource, batch: Batch[np.ndarray]) -> None:
        """Give `replay` the errors of every update that has ended since the last call."""
        finished, self._finished = self._finished, []
        for indices, details in finished:
            if replay.wants_errors and indices is not None:
                replay.update_priorities(indices, self._errors(details))

    def start(self, callback: BaseCallback) -> None:
        if self._policy.device.type != "cpu":
            raise OptionError("asynchronous", "hogwild shares weights in the CPU's memory, so it needs device='cpu'")
        self._callback = callback

    def wait(self) -> None:
        """A failure is kept for `finish`, so that a save can go on."""
        try:
            while self._workers and self._busy_with:
                self._take_results(self._workers, block=True)
        except (WorkerError, NonFiniteError) as failure:
            self._failure = failure

    def finish(self) -> None:
        self.wait()
        failure = self._failure
        self._stop_workers()
        if failure:
            raise failure

    def close(self) -> None:
        self._callback = None
        self._stop_workers()

    def _start_workers(self) -> None:
        modules, count = (self._policy, self._targets), self._mode.learners
        makers = [partial(_Worker, packed(modules), int(np.random.randint(2**31))) for _ in range(count)]
        threads = max(torch.get_num_threads() // count, 1)
        self._workers = Workers(makers, "learner", self._mode.timeout or DEFAULT_TIMEOUT, threads)
        tensors = _trained_tensors(*modules)
        _move_to_shared_memory(tensors, [self._policy.q_net, *self._targets])
        self._workers.call_all(_Worker.share, [([tensor.data for tensor in tensors],)] * count)
        self._sharing, self._shared_state = Watch([], tensors), self._policy.optimizer.state
        self._here, self._were_trainable = TorchQLearner(self._policy), self._trainable()

    def _stop_workers(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers, self._busy_with, self._failure = None, {}, None

    def _still_shares(self) -> bool:
        """Not after `set_parameters`, or once weights have been frozen or thawed."""
        same_state = self._policy.optimizer.state is self._shared_state
        return same_state and self._sharing.is_unchanged() and self._trainable() == self._were_trainable

    def _trainable(self) -> list[bool]:
        return [weights.requires_grad for group in self._policy.optimizer.param_groups for weights in group["params"]]

    def _hand_out(self, workers: Workers, batch: Batch[np.ndarray], n_targets: int, objective: QObjective) -> None:
        self._take_results(workers, block=len(self._busy_with) == len(workers))
        free = next(index for index in range(len(workers)) if index not in self._busy_with)
        settings = [group | {"params": None} for group in self._policy.optimizer.param_groups]
        workers.send(free, _Worker.update, batch, n_targets, objective, settings)
        self._busy_with[free] = batch.indices

    def _take_results(self, workers: Workers, block: bool) -> None:
        try:
            for worker in workers.ready(block):
                self._record(self._busy_with.pop(worker), *workers.receive(worker))
        finally:
            if workers.is_closed:
                self._stop_workers()

    def _record(self, indices: np.ndarray | None, loss: float, details: UpdateDetails) -> None:
        self._loss, self._details = loss, details
        self._finished.append((indices, details))


def _update(
    learner: TorchQLearner, batch: Batch[np.ndarray], targets: Sequence[nn.Module], objective: QObjective
) -> tuple[float, UpdateDetails]:
    loss, details = float(learner.update(learner.prepare(batch), targets, objective)), learner.details()
    assert details is not None
    return loss, details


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


class _Worker:
    """A torch learner in a process of its own, on the shared tensors."""

    def __init__(self, modules: bytes, seed: int) -> None:
        self._policy, self._targets = unpacked(modules)
        self._policy.set_training_mode(True)
        self._learner = TorchQLearner(self._policy)
        torch.manual_seed(seed)

    def share(self, tensors: list[Tensor]) -> None:
        for own, shared in zip(_trained_tensors(self._policy, self._targets), tensors, strict=True):
            own.data = shared

    def update(
        self, batch: Batch[np.ndarray], n_targets: int, objective: QObjective, settings: list[dict[str, object]]
    ) -> tuple[float, UpdateDetails]:
        """A schedule or a callback may have changed the optimizer's `settings`."""
        for group, own in zip(self._policy.optimizer.param_groups, settings, strict=True):
            group.update(own, params=group["params"])
        return _update(self._learner, batch, self._targets[:n_targets], objective)

    def close(self) -> None:
        pass
