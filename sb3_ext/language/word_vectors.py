"""Word vectors in GloVe's text format: a word and its numbers on each line, the commonest words first."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from sb3_ext.errors import InputError

COMMON_WORDS = 20_000


def read_word_vectors(path: str | Path, needed: Collection[str]) -> dict[str, np.ndarray]:
    """The `needed` words, and the commonest others so that new instructions can use them. Files run to gigabytes."""
    vectors: dict[str, np.ndarray] = {}
    size = 0
    try:
        with Path(path).open("rb") as file:
            for number, line in _utf8_lines(file):
                word, *rest = line.split(maxsplit=1) or [""]
                word = word.casefold()
                is_wanted = word in needed or (len(vectors) < COMMON_WORDS and word.isalnum())
                if not is_wanted or word in vectors:
                    continue
                fields = "".join(rest).split()
                if not vectors and word.isdigit() and len(fields) == 1:  # word2vec's header
                    continue
                size = size or len(fields)
                if len(fields) > size and not _is_number(fields[0]):  # GloVe has a few entries of several words
                    continue
                if not size or len(fields) != size or not all(map(_is_number, fields)):
                    raise InputError(f"{path}:{number}: expected a word and {size or 'its'} numbers")
                vectors[word] = np.array(fields, dtype=np.float32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if vectors.keys().isdisjoint(needed):
        raise InputError(f"{path} has none of the words in the data")
    return vectors


def _utf8_lines(lines: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Number the lines, and leave out those that are not UTF-8: word2vec cuts long words in mid-character."""
    for number, line in enumerate(lines, 1):
        with suppress(UnicodeDecodeError):
            yield number, line.decode("utf-8-sig")


def _is_number(field: str) -> bool:
    try:
        return abs(float(field)) < 1e30
    except ValueError:
        return False
