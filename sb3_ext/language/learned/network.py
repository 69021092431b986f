"""LEARN's classifier, which says whether a trajectory is related to a sentence: in torch to train, compiled to run."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from sb3_ext.language.text import embed_sentences
from sb3_ext.storage.compiled import kernel

WIDTH = 64
PADDING, UNKNOWN = 0, 1
MAX_WORDS = 40
WORD_DROPOUT = 0.1  # teaches the encoder what to make of a word that it has never seen


class WordEncoder(nn.Module):
    """A vector for each word, learned or given, read by a GRU."""

    def __init__(self, vocabulary: Sequence[str], size: int) -> None:
        super().__init__()
        self.word_ids = {word: index for index, word in enumerate(vocabulary, UNKNOWN + 1)}
        self.embedding = nn.Embedding(len(vocabulary) + 2, size, padding_idx=PADDING)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.gru = nn.GRU(size, WIDTH, batch_first=True)

    def fix_vectors(self, vectors: np.ndarray) -> None:
        """Use pretrained vectors for the vocabulary, and do not train them."""
        self.embedding.requires_grad_(False).weight.zero_()[UNKNOWN + 1 :] = torch.from_numpy(vectors)

    def prepare(self, sentences: Sequence[str]) -> Tensor:
        """Turn sentences into padded rows of word ids."""
        ids = [[self.word_ids.get(word, UNKNOWN) for word in sentence.split()[:MAX_WORDS]] for sentence in sentences]
        return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ids], batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids[:, ids.any(dim=0)]
        is_word = (ids != PADDING).unsqueeze(-1)
        if self.training:
            ids = ids.masked_fill(torch.rand(ids.shape) < WORD_DROPOUT, UNKNOWN)
        states, _ = self.gru(self.embedding(ids))
        return states.masked_fill(~is_word, -1).amax(dim=1)


class PretrainedEncoder(nn.Module):
    """A small network on the fixed vector of a sentence-transformers model."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.name = name
        self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def prepare(self, sentences: Sequence[str]) -> Tensor:
        vectors = torch.from_numpy(embed_sentences(self.name, list(sentences)))
        return vectors * vectors.shape[1] ** 0.5 / 2

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors)


class BlindEncoder(nn.Module):
    """Gives every sentence the same vector: the baseline that shows what trajectories alone give away."""

    def prepare(self, sentences: Sequence[str]) -> Tensor:
        return torch.ones(len(sentences), WIDTH)

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors


class RelatednessNetwork(nn.Module):
    """Encodes a trajectory's features and a sentence, and judges the pair."""

    offset: Tensor
    scale: Tensor

    def __init__(self, n_features: int, text: WordEncoder | PretrainedEncoder | BlindEncoder) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))
        self.text = text
        self.trajectory = _mlp(n_features, WIDTH, WIDTH, WIDTH)
        self.judge = _mlp(2 * WIDTH, WIDTH, 1)

    def encode_trajectories(self, features: Tensor) -> Tensor:
        return self.trajectory((features - self.offset) / self.scale)

    def forward(self, trajectories: Tensor, sentences: Tensor) -> Tensor:
        """The log-odds of being related, from the two encodings."""
        return self.judge(torch.cat([trajectories, trajectories * sentences], dim=-1)).squeeze(-1)


def _mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


# A trained network as one compiled call. On a single row, torch or NumPy would cost a fifth of an Atari step.


class FrozenNetwork:
    """A trained network's weights, laid out for the kernel.

    :param takes_counts: the input is action counts, which become `frequency_features` on the way in
    """

    def __init__(self, network: RelatednessNetwork, takes_counts: bool) -> None:
        linear = [layer for layer in [*network.trajectory, *network.judge] if isinstance(layer, nn.Linear)]
        # Each layer is one matrix, [inputs + 1, outputs], with the bias as its last row.
        layers = [np.vstack([layer.weight.detach().numpy().T, layer.bias.detach().numpy()]) for layer in linear]
        layers[0][:-1] /= network.scale.numpy()[:, None]
        layers[0][-1] -= network.offset.numpy() @ layers[0][:-1]
        self._layers = [np.ascontiguousarray(layer) for layer in layers]
        self._takes_counts = takes_counts

    def potentials(self, summaries: np.ndarray, sentences: np.ndarray) -> np.ndarray:
        """Compute p(related) - p(unrelated) for each row."""
        return _potentials(summaries, sentences, self._takes_counts, *self._layers)


@kernel()
def _potentials(
    summaries: np.ndarray,
    sentences: np.ndarray,
    takes_counts: bool,
    first: np.ndarray,
    second: np.ndarray,
    third: np.ndarray,
    judge: np.ndarray,
    verdict: np.ndarray,
) -> np.ndarray:
    potentials = np.zeros(len(summaries))
    for row in range(len(summaries)):
        features = summaries[row].copy()
        if takes_counts:
            if not features.any():  # no evidence either way
                continue
            features /= features.sum()
            features = np.concatenate((features, np.sqrt(features)))
        trajectory = _layer(_layer(_layer(features, first, True), second, True), third, False)
        both = np.concatenate((trajectory, trajectory * sentences[row]))
        log_odds = _layer(_layer(both, judge, True), verdict, False)[0]
        potentials[row] = np.tanh(log_odds / 2)  # p - (1 - p)
    return potentials


@kernel(entry=False)
def _layer(inputs: np.ndarray, matrix: np.ndarray, rectify: bool) -> np.ndarray:
    outputs = matrix[-1].copy()
    for index in range(len(inputs)):
        value, weights = inputs[index], matrix[index]
        if value != 0:
            for unit in range(len(outputs)):
                outputs[unit] += value * weights[unit]
    return np.maximum(outputs, np.float32(0)) if rectify else outputs
