"""PPO on the fused engine."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_ext.engine.flat import FlatAdam, FlatLayout, aligned_zeros
from sb3_ext.engine.kernels import dense, ppo
from sb3_ext.engine.kernels.adam import APPLY, DIFFERENTIATE, PREPARE
from sb3_ext.engine.kernels.held import Held, hold
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.engine.peers import Peers, jointly_standardized
from sb3_ext.engine.program import ProgramBuilder
from sb3_ext.engine.support import check_learning, check_methods, check_modules, check_observations, require
from sb3_ext.engine.threads import MOST_SHARDS, count_shards, run_update
from sb3_ext.engine.torch_ppo import Epoch, PPOObjective
from sb3_ext.engine.watch import NetworkWatch, watch_classes
from sb3_ext.engine.workspace import Features, Workspace
from sb3_ext.rules.randomness import global_generator

_PLANS_KEPT = 8
_ADVANTAGES = ppo.TABLE_ROWS.index("advantages") - len(ppo.TABLE_ROWS)  # a table's column, counted from its last
_DISTRIBUTIONS = (CategoricalDistribution, MultiCategoricalDistribution, DiagGaussianDistribution)


class _Plan:
    """The actor and the critic laid out for batches of one size."""

    def __init__(
        self, policy: Any, layout: FlatLayout, weights: np.ndarray, gradients: np.ndarray, batch_size: int, learns: bool
    ) -> None:
        sizes, n_outputs = _branch_sizes(policy.action_space), policy.action_net.out_features
        require(n_outputs == (sizes.sum() if len(sizes) else len(policy.log_std)), "an action layer of another size")
        self.n_shards = count_shards(batch_size, layout.size) if learns else 1
        space, n_draws = Workspace(batch_size, n_shards=self.n_shards), len(sizes) or n_outputs
        n_rows = dict.fromkeys(ppo.TABLE_ROWS, 1) | {
            "inputs": Features(policy.observation_space).size,
            "actions": n_draws,
        }
        n_rows |= {"weights": 1, "outputs": n_outputs, "values": 1, "probabilities": n_outputs, "draws": n_draws}
        blocks = {name: space.block(count) for name, count in n_rows.items()}
        builder, towers = ProgramBuilder(space, layout, blocks["inputs"]), policy.mlp_extractor
        builder.add_stack([*towers.policy_net, policy.action_net], [blocks["inputs"]], [blocks["outputs"]])
        builder.add_stack([*towers.value_net, policy.value_net], [blocks["inputs"]], [blocks["values"]])
        space.allocate()

        fields = {name: block.row for name, block in blocks.items()}
        fields |= {"stride": space.stride, "n_columns": space.n_columns, "n_outputs": n_outputs}
        fields["log_std"] = 0 if len(sizes) else layout.start(policy.log_std)
        at = np.array([tuple(fields[name] for name in ppo.PPO_LAYOUT.names or ())], ppo.PPO_LAYOUT)
        self.results = tuple(
            np.zeros(shape, np.float32) for shape in [(batch_size, n_draws), (batch_size, 1), batch_size]
        )
        self.held: Held | None = None  # a kernel's arguments
        self.program = ppo.PPOProgram(at, builder.table(), sizes, weights, space.values)
        if learns:
            space.port(blocks["weights"]).write(np.full(batch_size, 1 / batch_size))
            self.learning = ppo.PPOLearning(
                settings=np.zeros(1, ppo.SETTINGS),
                deltas=aligned_zeros(*space.values.shape),
                scratch=aligned_zeros(self.n_shards, dense.scratch_size(self.program.layers)),
                gradients=gradients[: self.n_shards],
                measures=np.zeros((self.n_shards, 6)),
            )


class FusedPPOEngine:
    """Raises `Unsupported`, with the model untouched, where it does not apply."""

    name = "fused"

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer) -> None:
        check_observations(policy.observation_space)
        require(not policy.use_sde, "gSDE")
        require(type(policy.action_dist) in _DISTRIBUTIONS, f"the {type(policy.action_dist).__name__}")
        require(type(buffer) is RolloutBuffer, f"the custom {type(buffer).__name__}")
        for part in (policy.action_dist, buffer):
            check_methods(part, type(part).__name__)
        check_modules(policy, known=(ActorCriticPolicy, MlpExtractor))
        check_learning(policy.optimizer, policy.named_parameters())
        self._policy, self._distribution = policy, policy.action_dist

        layout = FlatLayout(list(policy.parameters()))
        weights, gradients = aligned_zeros(layout.size), aligned_zeros(MOST_SHARDS, layout.size)
        self._features, self._sizes = Features(policy.observation_space), _branch_sizes(policy.action_space)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_Plan, policy, layout, weights, gradients))
        self._plan(1, False)  # finds the layers that do not fit
        layout.move_in(list(policy.parameters()), weights)
        self._adam = FlatAdam(policy.optimizer, layout, gradients[0])
        self._watch = NetworkWatch([policy], [policy.action_dist, buffer])
        self.classes = watch_classes([*policy.modules(), policy.action_dist, buffer])
        self._action_type = np.int64 if len(self._sizes) else np.float32
        self._action_shape = (-1, *policy.action_space.shape)  # type: ignore[misc]

    def can_act(self) -> bool:
        return self._watch.is_unchanged() and self._policy.action_dist is self._distribution

    def can_train(self) -> bool:
        return self.can_act() and self._adam.still_applies(self._policy.optimizer)

    def act(self, observations: np.ndarray, draws: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions, values and log-probabilities. Without `draws`, only the values mean anything."""
        plan = self._plan(len(observations), False)
        plan.held = plan.held or hold((plan.program, plan.results))
        generator, lock = global_generator()
        with lock:
            ppo.act(plan.held, generator, self._features(observations), draws)
        actions, values, log_probs = plan.results
        return actions.astype(self._action_type).reshape(self._action_shape), values.copy(), log_probs.copy()

    def epochs(
        self, buffer: RolloutBuffer, batch_size: int, objective: PPOObjective, peers: Peers | None = None
    ) -> Iterator[Epoch]:
        """One pass over the buffer for each item that is taken, in the order that SB3 would draw."""
        table, standardizes = self._table(buffer), objective.normalize_advantage
        objective = objective._replace(normalize_advantage=standardizes and not peers)  # the kernel sees only our part
        settings = tuple(math.inf if value is None else value for value in objective)
        adam, size, advantages = self._adam.current(), batch_size or len(table), table[:, _ADVANTAGES].copy()
        update = partial(_update_jointly, peers) if peers else _update
        while True:
            order, rows, stopped = np.random.permutation(len(table)), [], False
            batches = [order[start : start + size] for start in range(0, len(table), size)]
            if peers and standardizes:
                parts = jointly_standardized([advantages[chosen] for chosen in batches], peers)
                table[order, _ADVANTAGES] = np.concatenate(parts)
            for chosen in batches:
                plan = self._plan(len(chosen), True)
                plan.learning.settings[0] = settings
                plan.held = plan.held or hold((plan.program, plan.learning, adam))
                norm = update(plan, table, chosen)
                rows.append(measures := plan.learning.measures[0].tolist())
                if not math.isfinite(norm + measures[ppo.LOSS]):
                    raise non_finite("the loss", measures[ppo.LOSS])
                if stopped := objective.kl_limit is not None and measures[ppo.KL] > objective.kl_limit:
                    break
            yield Epoch(np.array(rows), stopped)

    def _table(self, buffer: RolloutBuffer) -> np.ndarray:
        """A row for each step, and the columns of `ppo.TABLE_ROWS`."""
        assert buffer.full, "the rollout is not complete"
        arrays = buffer.observations, buffer.actions, buffer.values, buffer.log_probs, buffer.advantages, buffer.returns
        observations, actions, *others = arrays if buffer.generator_ready else map(buffer.swap_and_flatten, arrays)
        wrong_shape = actions.shape[1:] != (len(self._sizes) or len(self._policy.log_std),)
        if wrong_shape or (len(self._sizes) and ((actions < 0) | (actions >= self._sizes)).any()):
            raise ValueError(f"an action in the rollout is out of bounds for {self._policy.action_space}")
        columns = [self._features(observations), actions, *others]
        table = np.concatenate([column.reshape(len(actions), -1) for column in columns], axis=1, dtype=np.float32)
        return np.ascontiguousarray(table)


def _update(plan: _Plan, table: np.ndarray, chosen: np.ndarray) -> float:
    return run_update(ppo.update, plan.n_shards, plan.held, table, chosen)


def _update_jointly(peers: Peers, plan: _Plan, table: np.ndarray, chosen: np.ndarray) -> float:
    """The kernel is paused before its last stage, which adds up the shards: the first then holds the peers' mean."""
    run_update(_Stages(PREPARE | DIFFERENTIATE), plan.n_shards, plan.held, table, chosen)
    gradients, measures = plan.learning.gradients, plan.learning.measures
    joint = peers.average(np.concatenate([gradients.sum(axis=0), measures.sum(axis=0)], dtype=np.float32))
    gradients[0], measures[0] = np.split(joint, [gradients.shape[1]])
    gradients[1:], measures[1:] = 0, 0
    return run_update(_Stages(APPLY), 1, plan.held, table, chosen)


class _Stages:
    """The update kernel, with only some of its stages."""

    def __init__(self, allowed: int) -> None:
        self._allowed, self.overloads = allowed, ppo.update.overloads  # type: ignore[attr-defined]

    def __call__(self, stages: int, *arguments: Any) -> float:
        return ppo.update(stages & self._allowed, *arguments)


def _branch_sizes(space: spaces.Space) -> np.ndarray:
    sizes = (
        space.nvec
        if isinstance(space, spaces.MultiDiscrete)
        else [space.n]
        if isinstance(space, spaces.Discrete)
        else []
    )
    return np.array(sizes, np.int64)
