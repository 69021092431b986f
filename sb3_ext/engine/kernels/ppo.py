"""PPO on a `FusedNetwork`: acting with an actor-critic, and a whole update as the torch engine defines it."""

import math
from typing import NamedTuple

import numpy as np

from sb3_ext.engine.kernels.launch import APPLY, DIFFERENTIATE, PREPARE, Packed
from sb3_ext.engine.kernels.matmul import LEAST_SPARSE_INPUTS, scatter
from sb3_ext.engine.kernels.network import (
    Gradients,
    Parameters,
    backward,
    forward,
    optimizer_step,
    shard_of,
    total_gradient,
)
from sb3_ext.engine.kernels.simd import (
    WIDTH,
    Lanes,
    Pointer,
    Vector,
    absolute,
    clip,
    exp,
    fill,
    if_greater,
    is_equal,
    lane_sum,
    lanes,
    pointer,
    softmax,
    vector,
)
from sb3_ext.errors import NonFiniteError
from sb3_ext.rules.randomness import Generator, normal, uniform
from sb3_ext.storage.compiled import kernel

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# From `inputs` to `returns` the rows are consecutive, and in the order of a rollout table's columns.
TABLE_ROWS = ("inputs", "actions", "old_values", "old_log_probs", "advantages", "returns")
_OTHER_ROWS = ("weights", "outputs", "values", "probabilities", "draws")
PPO_LAYOUT = np.dtype(
    [(name, np.int64) for name in ("stride", "n_columns", "n_outputs", "log_std", *TABLE_ROWS, *_OTHER_ROWS)]
)
_SETTINGS = ("clip_range", "clip_range_vf", "ent_coef", "vf_coef", "normalize_advantage", "max_grad_norm", "kl_limit")
SETTINGS = np.dtype([(name, np.float64) for name in _SETTINGS])
POLICY_LOSS, VALUE_LOSS, ENTROPY_LOSS, KL, CLIP_FRACTION, LOSS = range(6)


class PPOProgram(NamedTuple):
    """What acting needs, for batches of one size."""

    layout: np.ndarray  # one PPO_LAYOUT
    operations: np.ndarray
    branch_sizes: np.ndarray  # empty for Gaussian actions
    parameters: Parameters
    values: np.ndarray  # the workspace: [shards, rows, stride]


class PPOLearning(NamedTuple):
    """What an update needs besides."""

    settings: np.ndarray  # one SETTINGS
    gradients: Gradients
    measures: np.ndarray  # [shards, 6]; the first row ends up with the total


@kernel()
def act(packed: Packed, generator: Generator, observations: np.ndarray, draws: bool) -> None:
    """Fill the packed actions, values and log-probabilities.

    Without `draws` no random number is used, and only the values count.
    """
    program, (actions, values, log_probs) = packed.contents
    at, rows, n_envs = program.layout[0], program.values[0], len(observations)
    n_draws = at.old_values - at.actions
    for env in range(n_envs):
        for feature in range(at.actions - at.inputs):
            rows[at.inputs + feature, env] = observations[env, feature]
        for draw in range(n_draws if draws else 0):
            rows[at.draws + draw, env] = uniform(generator) if len(program.branch_sizes) else normal(generator)
    _sample(program)
    for env in range(n_envs):
        for draw in range(n_draws):
            actions[env, draw] = rows[at.actions + draw, env]
        values[env, 0], log_probs[env] = rows[at.values, env], rows[at.old_log_probs, env]
        if np.isnan(log_probs[env]):
            raise NonFiniteError("the policy gave NaN: look for a NaN or an infinity in the observation")


@kernel(entry=False)
def _sample(program: PPOProgram) -> None:
    """Run the network, and turn the `draws` rows into actions and their log-probabilities."""
    at, weights, values = program.layout[0], pointer(program.parameters.weights, 0), pointer(program.values, 0)
    forward(program.operations, weights, values, at.stride)
    for column in range(0, at.n_columns, WIDTH):
        rows, log_prob, first = lanes(values + column, at.stride), vector(0), 0
        for branch in range(len(program.branch_sizes)):
            size, logits = program.branch_sizes[branch], rows + (at.outputs + first)
            normaliser = softmax(logits, size, rows + at.probabilities)
            action, logit, below = vector(0), logits[0], vector(0)
            for choice in range(1, size):
                below += rows[at.probabilities + choice - 1]
                action = if_greater(rows[at.draws + branch], below, choice, action)
                logit = if_greater(rows[at.draws + branch], below, logits[choice], logit)
            rows[at.actions + branch] = action
            log_prob += logit - normaliser
            first += size
        for axis in range(first, at.n_outputs):
            log_std, mean = weights[at.log_std + axis], rows[at.outputs + axis]
            rows[at.actions + axis] = action = mean + math.exp(log_std) * rows[at.draws + axis]
            score = (action - mean) * math.exp(-log_std)
            log_prob -= 0.5 * score * score + (log_std + _HALF_LOG_TWO_PI)
        rows[at.old_log_probs] = log_prob


@kernel(threaded=True)
def update(stages: int, first: int, last: int, packed: Packed, table: np.ndarray, chosen: np.ndarray) -> float:
    """Learn from the `chosen` rows of `table`, if the loss and the returned norm are finite and the KL is low."""
    program, learning, adam = packed.contents
    settings, measures = learning.settings[0], learning.measures
    if stages & PREPARE:
        _gather(program, table, chosen, settings.normalize_advantage != 0 and len(chosen) > 1)
    if stages & DIFFERENTIATE:
        for shard in range(first, last):
            _differentiate(program, learning, shard)
    if not stages & APPLY:
        return 0.0
    for shard in range(1, len(measures)):
        for measure in range(measures.shape[1]):
            measures[0, measure] += measures[shard, measure]
    total = measures[0]
    total[LOSS] = total[POLICY_LOSS] + settings.ent_coef * total[ENTROPY_LOSS] + settings.vf_coef * total[VALUE_LOSS]
    gradients = total_gradient(program.parameters, learning.gradients)
    allowed = np.isfinite(total[LOSS]) and total[KL] <= settings.kl_limit
    return optimizer_step(adam, program.parameters, gradients, settings.max_grad_norm, np.inf, allowed)


@kernel(entry=False)
def _gather(program: PPOProgram, table: np.ndarray, chosen: np.ndarray, standardize: bool) -> None:
    """Copy the `chosen` rows of `table` into the workspace's columns."""
    at, values, count = program.layout[0], program.values, len(chosen)
    advantages, mean, scale = at.advantages - at.inputs, 0.0, 1.0
    if standardize:
        squares = 0.0
        for row in chosen:
            mean += table[row, advantages] / count
        for row in chosen:
            squares += (table[row, advantages] - mean) * (table[row, advantages] - mean)
        scale = 1 / (np.sqrt(squares / (count - 1)) + 1e-8)
    n_scattered = table.shape[1] // WIDTH * WIDTH if table.shape[1] >= LEAST_SPARSE_INPUTS else 0
    for shard in range(len(values)):
        inputs = lanes(pointer(values, (shard * values.shape[1] + at.inputs) * at.stride), WIDTH)
        fill(inputs, n_scattered * at.stride // WIDTH, vector(0))
    for position in range(count):
        shard, column = divmod(position, count // len(values))
        destination = pointer(values, (shard * values.shape[1] + at.inputs) * at.stride + column)
        scatter(pointer(table, chosen[position] * table.shape[1]), n_scattered, destination, at.stride)
        for field in range(n_scattered, table.shape[1]):
            values[shard, at.inputs + field, column] = table[chosen[position], field]
        values[shard, at.advantages, column] = (table[chosen[position], advantages] - mean) * scale


@kernel(entry=False)
def _differentiate(program: PPOProgram, learning: PPOLearning, shard: int) -> None:
    """Compute one shard's measures and the gradient of its loss."""
    at, settings, measures = program.layout[0], learning.settings[0], learning.measures[shard]
    weights, gradients = pointer(program.parameters.weights, 0), shard_of(learning.gradients.weights, shard)
    values, deltas = shard_of(program.values, shard), shard_of(learning.gradients.deltas, shard)
    is_gaussian = len(program.branch_sizes) == 0
    for measure in range(len(measures)):
        measures[measure] = 0
    for axis in range(at.n_outputs if is_gaussian else 0):
        gradients[at.log_std + axis] = 0

    forward(program.operations, weights, values, at.stride)
    for column in range(0, at.n_columns, WIDTH):
        rows, slopes = lanes(values + column, at.stride), lanes(deltas + column, at.stride)
        share = rows[at.weights]  # 1 / the batch size, and 0 for padding
        if is_gaussian:
            log_prob, entropy = _gaussian(at, weights + at.log_std, rows)
        else:
            log_prob, entropy = _categorical(at, program.branch_sizes, rows, slopes)
        of_log_prob = _policy_loss(at, settings, rows, log_prob, measures)
        of_entropy = -settings.ent_coef * share
        measures[ENTROPY_LOSS] -= lane_sum(share * entropy)
        if is_gaussian:
            _gaussian_backward(at, weights, rows, of_log_prob, of_entropy, slopes, gradients)
        else:
            _categorical_backward(at, program.branch_sizes, rows, of_log_prob, of_entropy, slopes)

        change, limit = rows[at.values] - rows[at.old_values], settings.clip_range_vf
        value = if_greater(absolute(change), limit, rows[at.old_values] + clip(change, -limit, limit), rows[at.values])
        error = value - rows[at.returns]
        measures[VALUE_LOSS] += lane_sum(share * error * error)
        slopes[at.values] = if_greater(absolute(change), limit, 0, 2 * settings.vf_coef * share * error)
    backward(program.operations, weights, values, at.stride, learning.gradients, shard)


@kernel(entry=False, inline=True)
def _policy_loss(at: np.record, settings: np.record, rows: Lanes, log_prob: Vector, measures: np.ndarray) -> Vector:
    """Add the clipped surrogate loss to `measures`, and return its gradient with respect to `log_prob`."""
    share, limit = rows[at.weights], settings.clip_range
    log_ratio = if_greater(share, 0, log_prob - rows[at.old_log_probs], 0)
    ratio, advantage = exp(log_ratio), share * rows[at.advantages]
    plain, clipped = advantage * ratio, advantage * clip(ratio, 1 - limit, 1 + limit)
    measures[POLICY_LOSS] -= lane_sum(if_greater(plain, clipped, clipped, plain))
    measures[KL] += lane_sum(share * (ratio - 1 - log_ratio))
    measures[CLIP_FRACTION] += lane_sum(if_greater(absolute(ratio - 1), limit, share, 0))
    return if_greater(plain, clipped, 0, 0 - plain)


@kernel(entry=False, inline=True)
def _gaussian(at: np.record, log_stds: Pointer, rows: Lanes) -> tuple[Vector, Vector]:
    """Return the actions' log-probability and the entropy."""
    log_prob, entropy = vector(0), vector(0)
    for axis in range(at.n_outputs):
        score = (rows[at.actions + axis] - rows[at.outputs + axis]) * math.exp(-log_stds[axis])
        log_prob -= 0.5 * score * score + (log_stds[axis] + _HALF_LOG_TWO_PI)
        entropy += 0.5 + _HALF_LOG_TWO_PI + log_stds[axis]
    return log_prob, entropy


@kernel(entry=False, inline=True)
def _gaussian_backward(
    at: np.record,
    weights: Pointer,
    rows: Lanes,
    of_log_prob: Vector,
    of_entropy: Vector,
    slopes: Lanes,
    gradients: Pointer,
) -> None:
    for axis in range(at.n_outputs):
        precision = math.exp(-weights[at.log_std + axis])
        score = (rows[at.actions + axis] - rows[at.outputs + axis]) * precision
        slopes[at.outputs + axis] = of_log_prob * score * precision
        gradients[at.log_std + axis] += lane_sum(of_log_prob * (score * score - 1) + of_entropy)


@kernel(entry=False, inline=True)
def _categorical(at: np.record, sizes: np.ndarray, rows: Lanes, slopes: Lanes) -> tuple[Vector, Vector]:
    """Return the actions' log-probability and the entropy, whose gradient at the logits is left in `slopes`."""
    log_prob, entropy, first = vector(0), vector(0), 0
    for branch in range(len(sizes)):
        logits, probabilities = rows + (at.outputs + first), rows + (at.probabilities + first)
        normaliser, own_entropy = softmax(logits, sizes[branch], probabilities), vector(0)
        for choice in range(sizes[branch]):
            log_prob += is_equal(rows[at.actions + branch], choice) * (logits[choice] - normaliser)
            own_entropy += probabilities[choice] * (normaliser - logits[choice])
        for choice in range(sizes[branch]):
            slopes[at.outputs + first + choice] = probabilities[choice] * (normaliser - logits[choice] - own_entropy)
        entropy += own_entropy
        first += sizes[branch]
    return log_prob, entropy


@kernel(entry=False, inline=True)
def _categorical_backward(
    at: np.record, sizes: np.ndarray, rows: Lanes, of_log_prob: Vector, of_entropy: Vector, slopes: Lanes
) -> None:
    first = 0
    for branch in range(len(sizes)):
        for choice in range(sizes[branch]):
            surprise = is_equal(rows[at.actions + branch], choice) - rows[at.probabilities + first + choice]
            row = at.outputs + first + choice
            slopes[row] = of_log_prob * surprise + of_entropy * slopes[row]
        first += sizes[branch]
