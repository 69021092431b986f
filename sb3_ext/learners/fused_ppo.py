"""PPO, MaskablePPO and A2C on the fused engine: a `FusedNetwork` under the kernels of `kernels.ppo`."""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from sb3_contrib.common.maskable import buffers as maskable_buffers
from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy, MaskableMultiInputActorCriticPolicy
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    Distribution,
    MultiCategoricalDistribution,
    StateDependentNoiseDistribution,
    TanhBijector,
)
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_ext.engine.kernels import ppo
from sb3_ext.engine.kernels.launch import APPLY, DIFFERENTIATE, PREPARE, Packed, count_shards, pack, run_update
from sb3_ext.engine.network import OPTIMIZERS, FusedNetwork, Graph
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.engine.support import check_methods, check_observations, require
from sb3_ext.engine.workspace import Block, Features, Workspace, aligned_zeros, record, round_up
from sb3_ext.envs.observations import Observations
from sb3_ext.learners.ppo import Choice, Epoch, PPOLearner, PPOObjective, RankGroup, jointly_standardized
from sb3_ext.rules.randomness import global_generator

_PLANS_KEPT = 8
_MOST_VALUES = 64  # in one pass, whose workspace then stays in the cache
_EXPLORE = ppo.CHOOSE | ppo.DRAW
_EXPLORE_AND_EVALUATE = _EXPLORE | ppo.EVALUATE
_ADVANTAGES = ppo.TABLE_ROWS.index("advantages") - len(ppo.TABLE_ROWS)  # a table's column, counted from its last
_MODULES = (
    *(ActorCriticPolicy, MultiInputActorCriticPolicy, MaskableActorCriticPolicy, MaskableMultiInputActorCriticPolicy),
    MlpExtractor,
)
_DISTRIBUTIONS = (
    *(CategoricalDistribution, MultiCategoricalDistribution, DiagGaussianDistribution, StateDependentNoiseDistribution),
    maskable.MaskableCategoricalDistribution,
    maskable.MaskableMultiCategoricalDistribution,
    maskable.MaskableBernoulliDistribution,
)
_BUFFERS = RolloutBuffer, DictRolloutBuffer
_MASKABLE_BUFFERS = maskable_buffers.MaskableRolloutBuffer, maskable_buffers.MaskableDictRolloutBuffer


class FusedPPOLearner(PPOLearner):
    """Acts and learns for an on-policy model in compiled calls, or raises `Unsupported` with the model untouched."""

    engine = "fused"

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer) -> None:
        check_observations(policy.observation_space)
        self._policy, self._distribution = policy, policy.action_dist
        self._has_masks = isinstance(self._distribution, maskable.MaskableDistribution)
        require(type(self._distribution) in _DISTRIBUTIONS, f"the {type(self._distribution).__name__}")
        require(
            type(buffer) in (_MASKABLE_BUFFERS if self._has_masks else _BUFFERS), f"the custom {type(buffer).__name__}"
        )
        self._sde = _SDESettings.of(self._distribution)
        others: list[object] = [self._distribution, buffer]
        if self._sde:
            require(not self._sde.learn_features, "gSDE that learns its features")
            if (bijector := self._sde.bijector) is not None:
                require(type(bijector) is TanhBijector, f"the {type(bijector).__name__}")
                others.append(bijector)
        for part in others:
            check_methods(part, type(part).__name__)
        network = FusedNetwork(policy, [policy.optimizer], optimizer_kinds=OPTIMIZERS, known=_MODULES, others=others)
        self._network, self._features = network, Features(policy.observation_space)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_Plan, policy, network, self._features.size))
        self._sizes = self._plan(1, False).program.branch_sizes  # which also finds the layers that do not fit
        network.take_over()
        self._noise: tuple[object, np.ndarray] = None, np.zeros(0)  # the last of gSDE's tensors, and a view of it

    def can_act(self) -> bool:
        return self._network.can_act() and self._has_same_distribution()

    def can_train(self) -> bool:
        return self._network.can_train(self._policy.optimizer) and self._has_same_distribution()

    def _has_same_distribution(self) -> bool:
        distribution = self._policy.action_dist
        return distribution is self._distribution and (not self._sde or _SDESettings.of(distribution) == self._sde)

    def is_reusable(self) -> bool:
        return self._network.classes.is_unchanged()

    def act(self, observations: Observations, draws: bool = False, masks: np.ndarray | None = None) -> Choice:
        features, jobs = self._features(observations), ppo.CHOOSE | ppo.EVALUATE | (ppo.DRAW if draws else 0)
        values, log_probs = np.empty((2, 1, len(features)), np.float32)
        return self._run(features, masks, jobs, values, log_probs, 0), values.T, log_probs[0]

    def explore(
        self, observations: Observations, masks: np.ndarray | None, buffer: RolloutBuffer, with_values: bool
    ) -> np.ndarray:
        jobs = _EXPLORE_AND_EVALUATE if with_values else _EXPLORE
        return self._run(self._features(observations), masks, jobs, buffer.values, buffer.log_probs, buffer.pos)

    def values(self, observations: Observations) -> np.ndarray:
        features = self._features(observations)
        values = np.empty((1, len(features)), np.float32)
        for start in range(0, len(features), _MOST_VALUES):
            part = values[:, start : start + _MOST_VALUES]
            self._run(features[start : start + _MOST_VALUES], None, ppo.EVALUATE, part, part, 0)
        return values.T

    def _run(
        self,
        features: np.ndarray,
        masks: np.ndarray | None,
        jobs: int,
        values: np.ndarray,
        log_probs: np.ndarray,
        step: int,
    ) -> np.ndarray:
        """Call `ppo.act`, and return the actions."""
        plan, (generator, lock) = self._plan(len(features), False), global_generator()
        with lock:  # it also keeps other threads off the workspace
            if masks is not None:
                plan.masks.write(masks)
            elif self._has_masks:
                plan.masks.fill(1)
            if self._sde and jobs & ppo.DRAW:
                plan.draws.write(self._exploration_matrices(len(features)))
            ppo.act(plan.for_acting, generator, features, jobs, values, log_probs, step)
            return plan.actions.copy()

    def reset_noise(self, n_envs: int) -> None:
        """The draws of SB3's `reset_noise`, without the `Normal` whose checks take longer than several steps."""
        distribution = self._distribution
        assert isinstance(distribution, StateDependentNoiseDistribution), "only gSDE has noise to reset"
        std = distribution.get_std(self._policy.log_std.detach())
        distribution.exploration_mat = torch.randn_like(std).mul_(std)
        distribution.exploration_matrices = std.new_empty((n_envs, *std.shape)).normal_().mul_(std)

    def _exploration_matrices(self, n_envs: int) -> np.ndarray:
        """Give each env the matrix that SB3 would: its own where there is one for each, or else the common one."""
        noise = vars(self._distribution)
        has_own = n_envs > 1 and noise["exploration_matrices"].shape[0] == n_envs
        if (matrices := noise["exploration_matrices" if has_own else "exploration_mat"]) is not self._noise[0]:
            self._noise = matrices, matrices.detach().numpy()
        return self._noise[1] if has_own or n_envs == 1 else np.tile(self._noise[1], (n_envs, 1))

    def epochs(
        self, buffer: RolloutBuffer, batch_size: int | None, objective: PPOObjective, ranks: RankGroup | None = None
    ) -> Iterator[Epoch]:
        """The batches are those that SB3 would draw."""
        table, standardizes = self._table(buffer), objective.normalize_advantage
        if ranks:  # the kernel sees only our part of a batch
            objective, advantages = objective._replace(normalize_advantage=False), table[:, _ADVANTAGES].copy()
        settings = *(math.inf if value is None else value for value in objective), objective.clip_range is not None
        self._network.optimizers[0].sync()
        size, update = batch_size or len(table), partial(_update_jointly, ranks) if ranks else _update
        while True:
            order, measures, stopped = np.random.permutation(len(table)), [], False
            if ranks and standardizes:
                parts = [advantages[order[start : start + size]] for start in range(0, len(table), size)]
                table[order, _ADVANTAGES] = np.concatenate(jointly_standardized(parts, ranks))
            for plan, batches in self._calls(order, size, one_by_one=ranks is not None):
                plan.learning.settings[0] = settings
                results = np.empty((len(batches), ppo.NORM + 1))
                n_learned = update(plan, table, batches, results)
                measures.append(results[: n_learned + 1, : ppo.NORM])
                if stopped := n_learned < len(batches):
                    loss, norm = results[n_learned, ppo.LOSS :].tolist()
                    if not math.isfinite(loss + norm):
                        raise non_finite("the loss", loss)
                    break
            yield Epoch(np.concatenate(measures), stopped)

    def _calls(self, order: np.ndarray, size: int, one_by_one: bool) -> Iterator[tuple["_Plan", np.ndarray]]:
        """Cut an epoch into batches. All of one size go in one call, unless threads or ranks must meet after each."""
        whole = len(order) // size * size
        for batches in (order[:whole].reshape(-1, size), order[None, whole:]):
            if batches.size:
                plan = self._plan(batches.shape[1], True)
                for part in batches[:, None] if one_by_one or plan.n_shards > 1 else [batches]:
                    yield plan, part

    def _table(self, buffer: RolloutBuffer) -> np.ndarray:
        """Flatten the rollout as SB3 does, into a row for each step with the columns of `ppo.TABLE_ROWS`."""
        assert buffer.full, "the rollout is not complete"
        actions, n_axes = buffer.actions, 1 if buffer.generator_ready else 2  # SB3's `get` has flattened it, or not
        wrong_shape = actions.shape[n_axes:] != (len(self._sizes) or self._policy.action_net.out_features,)
        if wrong_shape or (len(self._sizes) and np.count_nonzero((actions < 0) | (actions >= self._sizes))):
            raise ValueError(f"an action in the rollout is out of bounds for {self._policy.action_space}")
        steps, stored = actions.shape[:n_axes], buffer.observations
        if isinstance(stored, dict):
            features = self._features({key: part.reshape(math.prod(steps), -1) for key, part in stored.items()})
        else:
            features = self._features(stored.reshape(math.prod(steps), -1))
        masks = [vars(buffer)["action_masks"].reshape(*steps, self._sizes.sum())] if self._has_masks else []
        columns = [features.reshape(*steps, -1), *masks, actions]
        columns += [
            one.reshape(*steps, 1) for one in (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
        ]
        table = np.concatenate(columns, axis=-1, dtype=np.float32)
        return np.ascontiguousarray(table.swapaxes(0, n_axes - 1)).reshape(len(features), -1)


class _SDESettings(NamedTuple):
    """What the kernels take from gSDE's distribution."""

    full_std: bool
    use_expln: bool
    epsilon: float
    learn_features: bool
    bijector: TanhBijector | None

    @classmethod
    def of(cls, distribution: Distribution) -> "_SDESettings | None":
        if not isinstance(distribution, StateDependentNoiseDistribution):
            return None
        return cls._make(map(vars(distribution).get, cls._fields))


class _Plan:
    """The actor and the critic laid out for batches of one size: their workspace, and the arguments of the kernels."""

    def __init__(
        self, policy: ActorCriticPolicy, network: FusedNetwork, n_features: int, batch_size: int, learns: bool
    ) -> None:
        sizes, action_shape = _branch_sizes(policy.action_dist), policy.action_space.shape or ()
        n_actions = math.prod(action_shape)
        n_outputs = int(sizes.sum()) if len(sizes) else n_actions
        fits = policy.action_net.out_features == n_outputs and len(sizes) in (0, n_actions)
        require(fits, "an action layer of another size")
        self.n_shards = count_shards(batch_size, network.layout.size) if learns else 1
        space = Workspace(batch_size, n_shards=self.n_shards)
        n_masks = n_outputs if isinstance(policy.action_dist, maskable.MaskableDistribution) else 0
        n_rows = dict.fromkeys(ppo.TABLE_ROWS, 1) | {"inputs": n_features, "masks": n_masks, "actions": n_actions}
        n_rows |= {"weights": 1, "outputs": n_outputs, "values": 1, "probabilities": n_outputs, "draws": n_actions}
        blocks, graph, towers = space.blocks(n_rows), Graph(network, space), policy.mlp_extractor
        latent = graph.add(towers.policy_net, [blocks["inputs"]])
        graph.add([policy.action_net], latent, [blocks["outputs"]])
        n_actor_operations = len(graph)
        graph.add([*towers.value_net, policy.value_net], [blocks["inputs"]], [blocks["values"]])
        sde = _state_dependent_noise(policy, space, latent[0], n_actions)
        require(sde or len(sizes) or policy.log_std.shape == (n_actions,), "a log_std of another size")
        if sde and not learns:
            blocks["draws"] = space.block(latent[0].n_rows * n_actions)
        operations = graph.table()
        space.allocate()

        log_std = 0 if len(sizes) else network.layout.start(policy.log_std)
        layout = space.layout(
            ppo.PPO_LAYOUT, blocks, n_outputs=n_outputs, n_actor_operations=n_actor_operations, log_std=log_std
        )
        self.program = ppo.PPOProgram(layout, operations, sizes, sde, network.parameters, space.values)
        self._optimizer = network.optimizers[0].state
        if learns:
            space.view(blocks["weights"]).fill(1 / batch_size)
            settings, measures = np.zeros(1, ppo.SETTINGS), np.zeros((self.n_shards, ppo.LOSS))
            self.learning = ppo.PPOLearning(settings, network.gradients(space, operations), measures)
        else:
            self.masks, self.draws = space.view(blocks["masks"]), space.view(blocks["draws"])
            self._actions = np.zeros((batch_size, n_actions), np.int64), np.zeros((batch_size, n_actions), np.float32)
            self.actions = self._actions[0 if len(sizes) else 1].reshape(batch_size, *action_shape)

    @cached_property
    def for_acting(self) -> Packed:
        return pack((self.program, *self._actions))

    @cached_property
    def for_update(self) -> Packed:
        return pack((self.program, self.learning, self._optimizer))


def _state_dependent_noise(
    policy: ActorCriticPolicy, space: Workspace, latent: Block, n_actions: int
) -> ppo.StateDependentNoise | None:
    """Reserve gSDE's rows and describe it to the kernels, if the policy uses it."""
    if (settings := _SDESettings.of(policy.action_dist)) is None:
        return None
    n_stds, bijector = n_actions if settings.full_std else 1, settings.bijector
    require(policy.log_std.shape == (latent.n_rows, n_stds), "a log_std of another size")
    fields: dict[str, float] = {name: space.block(n_actions).row for name in ("variances", "residuals")}
    fields |= {"latent": latent.row, "n_latent": latent.n_rows, "n_stds": n_stds}
    fields |= {"use_expln": settings.use_expln, "epsilon": settings.epsilon}
    fields |= {"squashes": True, "squash_epsilon": bijector.epsilon} if bijector else {}
    squares = aligned_zeros(space.n_shards, 2, round_up(policy.log_std.numel()))
    return ppo.StateDependentNoise(record(ppo.SDE_LAYOUT, **fields), squares)


def _update(plan: _Plan, *arrays: np.ndarray) -> int:
    return run_update(ppo.update, plan.n_shards, plan.for_update, *arrays)


def _update_jointly(ranks: RankGroup, plan: _Plan, *arrays: np.ndarray) -> int:
    """Pause the kernel before its last stage, which adds up the shards, and put the ranks' mean in the first."""
    run_update(ppo.update, plan.n_shards, plan.for_update, *arrays, stages=PREPARE | DIFFERENTIATE)
    gradients, measures = plan.learning.gradients.weights, plan.learning.measures
    joint = ranks.average(np.concatenate([gradients.sum(axis=0), measures.sum(axis=0)], dtype=np.float32))
    gradients[0], measures[0] = np.split(joint, [gradients.shape[1]])
    gradients[1:], measures[1:] = 0, 0
    return run_update(ppo.update, plan.n_shards, plan.for_update, *arrays, stages=APPLY)


def _branch_sizes(distribution: Distribution) -> np.ndarray:
    """Count the choices in each branch of a discrete distribution. A continuous one has no branches."""
    if isinstance(distribution, MultiCategoricalDistribution | maskable.MaskableMultiCategoricalDistribution):
        return np.array(distribution.action_dims, np.int64)
    if isinstance(distribution, CategoricalDistribution | maskable.MaskableCategoricalDistribution):
        return np.array([distribution.action_dim], np.int64)
    return np.zeros(0, np.int64)
