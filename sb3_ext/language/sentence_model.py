"""Pretrained sentence-transformers models, loaded once and only when needed."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from sb3_ext.errors import InputError

DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed_sentences(name: str, sentences: list[str]) -> np.ndarray:
    """Unit vectors, [sentences, size]."""
    return _load(name).encode(sentences, normalize_embeddings=True, show_progress_bar=False)


@lru_cache(maxsize=2)
def _load(name: str) -> Any:
    with torch.random.fork_rng(devices=[]):  # loading must not move the agent's random numbers
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise InputError("a pretrained sentence model needs: pip install 'sb3-ext[language]'") from error
        try:
            return SentenceTransformer(name, device="cpu", trust_remote_code=False)
        except Exception as error:  # the hub's client has errors of its own for timeouts and proxies
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"cannot load the sentence model {name!r}: {reason}") from error
