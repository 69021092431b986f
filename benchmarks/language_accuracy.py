"""Accuracy of the action-frequency model on the rooms that LEARN's authors held out, for each encoder.

    python benchmarks/language_accuracy.py DATA/clips.jsonl [--word-vectors glove.6B.50d.txt]

The score depends on where the swapped sentence comes from, so three sources are reported.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from results import Results

from sb3_ext.language.learned.data import Clip, read_clips
from sb3_ext.language.learned.models import TrainedModel
from sb3_ext.language.learned.training import ActionWindows, TrainingOptions, train_model
from sb3_ext.language.text import DEFAULT_SENTENCE_MODEL

SEEDS = (0, 1, 2)
PAIRS = 100_000


@torch.no_grad()
def stricter_scores(model: TrainedModel, clips: list[Clip]) -> dict[str, float]:
    """Swaps from any other clip, even in the same words (the authors' way), and from another window."""
    rng, network = np.random.default_rng(0), model.network
    windows = ActionWindows(clips, model.card, "held-out")
    rows, features = windows.sample(PAIRS, rng)
    trajectories = network.encode_trajectories(torch.from_numpy(features))
    sentences = network.text(network.text.prepare(windows.sentences.tolist()))[windows.sentence_ids]
    accepted = (network(trajectories, sentences[rows]) > 0).double().mean()
    scores = {}
    for name, others in [("any_clip", rng.integers(len(clips), size=PAIRS)), ("any_window", rng.permutation(rows))]:
        rejected = network(trajectories, sentences[others]) <= 0
        scores[name] = (
            float(accepted + rejected[windows.clip_ids[rows] != windows.clip_ids[others]].double().mean()) / 2
        )
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--word-vectors", type=Path)
    args = parser.parse_args()
    clips, results = read_clips([args.clips]), Results("language_accuracy")
    models: dict[str, dict[str, Any]] = {
        "learned embeddings": {},
        "all-MiniLM-L6-v2": {"sentence_model": DEFAULT_SENTENCE_MODEL},
        "learned embeddings, the paper's recipe": {"recipe": "paper"},
    }
    if args.word_vectors:
        models[args.word_vectors.name] = {"word_vectors": args.word_vectors}

    def accuracies(model: str, seed: int) -> dict[str, float]:
        trained = train_model(clips, TrainingOptions(seed=seed, **models[model]))
        scores = trained.card.held_out | stricter_scores(trained, [clip for clip in clips if clip.held_out])
        return {name: round(accuracy, 4) for name, accuracy in scores.items()}

    for seed in SEEDS:
        for model in models:
            print(results.measure(accuracies, model=model, seed=seed), flush=True)
