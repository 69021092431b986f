"""PPO on the fused engine: a `FusedNetwork` under the kernels of `kernels.ppo`."""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_ext.engine.kernels import ppo
from sb3_ext.engine.kernels.launch import APPLY, DIFFERENTIATE, PREPARE, Packed, count_shards, pack, run_update
from sb3_ext.engine.network import FusedNetwork, Graph
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.engine.support import check_methods, check_observations, require
from sb3_ext.engine.workspace import Features, Workspace
from sb3_ext.learners.ppo import Epoch, PPOLearner, PPOObjective, RankGroup, jointly_standardized
from sb3_ext.rules.randomness import global_generator

_PLANS_KEPT = 8
_ADVANTAGES = ppo.TABLE_ROWS.index("advantages") - len(ppo.TABLE_ROWS)  # a table's column, counted from its last
_DISTRIBUTIONS = (CategoricalDistribution, MultiCategoricalDistribution, DiagGaussianDistribution)


class FusedPPOLearner(PPOLearner):
    """Acts and learns for a PPO policy in compiled calls, or raises `Unsupported` with the model untouched."""

    engine = "fused"

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer) -> None:
        check_observations(policy.observation_space)
        require(not policy.use_sde, "gSDE")
        require(type(policy.action_dist) in _DISTRIBUTIONS, f"the {type(policy.action_dist).__name__}")
        require(type(buffer) in (RolloutBuffer, DictRolloutBuffer), f"the custom {type(buffer).__name__}")
        for part in (policy.action_dist, buffer):
            check_methods(part, type(part).__name__)
        known, others = (ActorCriticPolicy, MultiInputActorCriticPolicy, MlpExtractor), [policy.action_dist, buffer]
        self._network = network = FusedNetwork(policy, [policy.optimizer], known=known, others=others)
        self._policy, self._distribution = policy, policy.action_dist
        self._features, self._sizes = Features(policy.observation_space), _branch_sizes(policy.action_space)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_Plan, policy, network, self._features.size))
        self._plan(1, False)  # finds the layers that do not fit
        network.take_over()
        self._action_type = np.int64 if len(self._sizes) else np.float32
        self._action_shape = (-1, *(policy.action_space.shape or ()))

    def can_act(self) -> bool:
        return self._network.can_act() and self._policy.action_dist is self._distribution

    def can_train(self) -> bool:
        return self._network.can_train(self._policy.optimizer) and self._policy.action_dist is self._distribution

    def is_reusable(self) -> bool:
        return self._network.classes.is_unchanged()

    def act(self, observations: np.ndarray, draws: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        features = self._features(observations)
        plan = self._plan(len(features), False)
        packed, (generator, lock) = plan.for_acting, global_generator()
        with lock:
            ppo.act(packed, generator, features, draws)
        actions, values, log_probs = plan.results
        return actions.astype(self._action_type).reshape(self._action_shape), values.copy(), log_probs.copy()

    def epochs(
        self, buffer: RolloutBuffer, batch_size: int, objective: PPOObjective, ranks: RankGroup | None = None
    ) -> Iterator[Epoch]:
        """The batches are those that SB3 would draw."""
        table, standardizes = self._table(buffer), objective.normalize_advantage
        objective = objective._replace(normalize_advantage=standardizes and not ranks)  # the kernel sees only our part
        settings = tuple(math.inf if value is None else value for value in objective)
        self._network.optimizers[0].sync()
        size, advantages = batch_size or len(table), table[:, _ADVANTAGES].copy()
        update = partial(_update_jointly, ranks) if ranks else _update
        while True:
            order, rows, stopped = np.random.permutation(len(table)), [], False
            batches = [order[start : start + size] for start in range(0, len(table), size)]
            if ranks and standardizes:
                parts = jointly_standardized([advantages[chosen] for chosen in batches], ranks)
                table[order, _ADVANTAGES] = np.concatenate(parts)
            for chosen in batches:
                plan = self._plan(len(chosen), True)
                plan.learning.settings[0] = settings
                norm = update(plan, table, chosen)
                rows.append(measures := plan.learning.measures[0].tolist())
                if not math.isfinite(norm + measures[ppo.LOSS]):
                    raise non_finite("the loss", measures[ppo.LOSS])
                if stopped := objective.kl_limit is not None and measures[ppo.KL] > objective.kl_limit:
                    break
            yield Epoch(np.array(rows), stopped)

    def _table(self, buffer: RolloutBuffer) -> np.ndarray:
        """Flatten the rollout into a row for each step, with the columns of `ppo.TABLE_ROWS`."""
        assert buffer.full, "the rollout is not complete"
        flat = np.asarray if buffer.generator_ready else buffer.swap_and_flatten
        actions, *others = map(
            flat, (buffer.actions, buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
        )
        stored = buffer.observations
        observations = {key: flat(part) for key, part in stored.items()} if isinstance(stored, dict) else flat(stored)
        wrong_shape = actions.shape[1:] != (len(self._sizes) or len(self._policy.log_std),)
        if wrong_shape or (len(self._sizes) and ((actions < 0) | (actions >= self._sizes)).any()):
            raise ValueError(f"an action in the rollout is out of bounds for {self._policy.action_space}")
        columns = [self._features(observations), actions, *others]
        table = np.concatenate([column.reshape(len(actions), -1) for column in columns], axis=1, dtype=np.float32)
        return np.ascontiguousarray(table)


class _Plan:
    """The actor and the critic laid out for batches of one size: their workspace, and the arguments of the kernels."""

    def __init__(
        self, policy: ActorCriticPolicy, network: FusedNetwork, n_features: int, batch_size: int, learns: bool
    ) -> None:
        sizes = _branch_sizes(policy.action_space)
        n_outputs = int(sizes.sum()) if len(sizes) else len(policy.log_std)
        require(policy.action_net.out_features == n_outputs, "an action layer of another size")
        self.n_shards = count_shards(batch_size, network.layout.size) if learns else 1
        space, n_draws = Workspace(batch_size, n_shards=self.n_shards), len(sizes) or n_outputs
        n_rows = dict.fromkeys(ppo.TABLE_ROWS, 1) | {"inputs": n_features, "actions": n_draws}
        n_rows |= {"weights": 1, "outputs": n_outputs, "values": 1, "probabilities": n_outputs, "draws": n_draws}
        blocks, graph, towers = space.blocks(n_rows), Graph(network, space), policy.mlp_extractor
        graph.add([*towers.policy_net, policy.action_net], [blocks["inputs"]], [blocks["outputs"]])
        graph.add([*towers.value_net, policy.value_net], [blocks["inputs"]], [blocks["values"]])
        operations = graph.table()
        space.allocate()

        log_std = 0 if len(sizes) else network.layout.start(policy.log_std)
        layout = space.layout(ppo.PPO_LAYOUT, blocks, n_outputs=n_outputs, log_std=log_std)
        self.program = ppo.PPOProgram(layout, operations, sizes, network.parameters, space.values)
        shapes = (batch_size, n_draws), (batch_size, 1), (batch_size,)
        self.results = tuple(np.zeros(shape, np.float32) for shape in shapes)  # of acting
        self._adam = network.optimizers[0].state
        if learns:
            space.view(blocks["weights"]).fill(1 / batch_size)
            settings, measures = np.zeros(1, ppo.SETTINGS), np.zeros((self.n_shards, 6))
            self.learning = ppo.PPOLearning(settings, network.gradients(space, operations), measures)

    @cached_property
    def for_acting(self) -> Packed:
        return pack((self.program, self.results))

    @cached_property
    def for_update(self) -> Packed:
        return pack((self.program, self.learning, self._adam))


def _update(plan: _Plan, table: np.ndarray, chosen: np.ndarray) -> float:
    return run_update(ppo.update, plan.n_shards, plan.for_update, table, chosen)


def _update_jointly(ranks: RankGroup, plan: _Plan, table: np.ndarray, chosen: np.ndarray) -> float:
    """Pause the kernel before its last stage, which adds up the shards, and put the ranks' mean in the first."""
    run_update(ppo.update, plan.n_shards, plan.for_update, table, chosen, stages=PREPARE | DIFFERENTIATE)
    gradients, measures = plan.learning.gradients.weights, plan.learning.measures
    joint = ranks.average(np.concatenate([gradients.sum(axis=0), measures.sum(axis=0)], dtype=np.float32))
    gradients[0], measures[0] = np.split(joint, [gradients.shape[1]])
    gradients[1:], measures[1:] = 0, 0
    return run_update(ppo.update, plan.n_shards, plan.for_update, table, chosen, stages=APPLY)


def _branch_sizes(space: spaces.Space) -> np.ndarray:
    """Count the choices in each branch of a discrete space. A continuous one has no branches."""
    if isinstance(space, spaces.MultiDiscrete):
        return np.array(space.nvec, np.int64)
    return np.array([space.n] if isinstance(space, spaces.Discrete) else [], np.int64)
