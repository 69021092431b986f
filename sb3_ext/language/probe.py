"""Which actions does a sentence reward? Rank correlations of the potential with each action's frequency."""

import numpy as np

from sb3_ext.errors import InputError
from sb3_ext.language.model import TrainedModel
from sb3_ext.language.text import plain_sentence

SAMPLES = 5000


def probe(model: TrainedModel, instruction: str) -> np.ndarray:
    """Over random policies that favour the actions that are common in the training data. One value for each action."""
    if model.kind != "actions":
        raise InputError("this model reads observations, not actions; ShapingLogger logs the correlation in training")
    sentence = model.encode(plain_sentence(instruction))
    weights = np.sqrt(model.card.action_shares)
    frequencies = np.random.default_rng(0).dirichlet(0.02 + 3 * weights / weights.sum(), SAMPLES)
    counted = (frequencies * model.card.counted_actions()).astype(np.float32)
    potentials = model.relatedness(counted, np.tile(sentence, (SAMPLES, 1)))
    return spearman(potentials, frequencies)


def spearman(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The rank correlation of `values`, [n], with each of `columns`, [n, k]; 0 where either is constant."""
    from scipy.stats import rankdata  # slow to import

    left, right = (rankdata(each, axis=0).T - (len(values) + 1) / 2 for each in (values, columns))
    return right @ left / np.maximum(np.linalg.norm(right, axis=1) * np.linalg.norm(left), 1e-12)
