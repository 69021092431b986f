"""Sentences as models take them: as plain words, and as the vectors of a pretrained sentence model."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from sb3_ext.errors import InputError

MAX_CHARACTERS = 2000
DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def plain_sentence(text: object, what: str = "the instruction") -> str:
    """Reduce `text` to lower-case words with one space between them. Case and punctuation mean nothing to a model."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {text!r:.80}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{what} has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    if not (sentence := _plain(text)):
        raise InputError(f"{what} is empty: {text!r} has no words")
    return sentence


@lru_cache(maxsize=4096)
def _plain(text: str) -> str:
    folded = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    # Marks (M) are the vowels of many scripts, so they stay with letters (L) and numbers (N).
    return " ".join("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded).split())


def embed_sentences(name: str, sentences: list[str]) -> np.ndarray:
    """Embed sentences as unit vectors, [sentences, size], with the sentence-transformers model `name`."""
    return _load_sentence_model(name).encode(sentences, normalize_embeddings=True, show_progress_bar=False)


@lru_cache(maxsize=2)
def _load_sentence_model(name: str) -> Any:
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
