"""What a sentence model says of two wordings of an action."""

from collections.abc import Sequence

import numpy as np

from sb3_ext.language.reader.phrases import Phrase
from sb3_ext.language.reader.vocabulary import SENSES, SURE_SENSES, as_command, stem
from sb3_ext.language.text import embed_sentences

MIN_NAME_COSINE = 0.62  # of two names for one thing
MIN_ACTION_COSINE = 0.6  # of two clauses whose things pair up
MIN_CLAUSE_COSINE = 0.8  # of two clauses whose things do not
MAX_UNRELATED_COSINE = 0.55
MIN_STANDARD_SCORE = 1.7
MAX_NEARER_SENSES = 1
MIN_LEAD = 0.04


class Judge:
    """Compares wordings by the cosines of a sentence model, embedding each once."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._vectors: dict[str, np.ndarray] = {}

    def cosines(self, text: str, others: Sequence[str]) -> np.ndarray:
        """The cosine of `text` with each of `others`."""
        if new := [each for each in dict.fromkeys([text, *others]) if each not in self._vectors]:
            self._vectors.update(zip(new, embed_sentences(self._model, new), strict=True))
        return np.stack([self._vectors[other] for other in others]) @ self._vectors[text]

    def is_same_thing(self, name: str, other: str) -> bool:
        """Whether two names are of one thing."""
        return bool(self.cosines(name, [other])[0] >= MIN_NAME_COSINE)

    def is_same_verb(self, verb: str, event: Phrase) -> bool:
        """Whether the sense of `event`'s verb is among the nearest to `verb`, of all the vocabulary's senses."""
        senses = SURE_SENSES.get(event.verb, set())
        verbs = [(-1, as_command(event.verb_text.split()))]
        verbs += [(-1 if sense in senses else sense, v) for sense, (sure, _) in enumerate(SENSES) for v in sure[:6]]
        cosines = self.cosines(f"to {as_command(verb.split())} it", [f"to {other} it" for _, other in verbs])
        nearest_first = list(dict.fromkeys(verbs[i][0] for i in np.argsort(-cosines)))
        return nearest_first.index(-1) <= MAX_NEARER_SENSES

    def is_same_action(self, command: str, words: Sequence[str], event: Phrase) -> bool:
        """Whether `command` does what `event`, described by `words`, does.

        Any two clauses about one thing look alike: "eat the key" is nearer to "pick up the key" than most paraphrases
        are. So the event has to stand out among decoys, which do every other everyday action to its things.
        """
        own = as_command(words)
        things = own.split()[len(event.verb_text.split()) :]
        senses = SURE_SENSES.get(event.verb, set())
        others = [sure[0] for sense, (sure, _) in enumerate(SENSES) if sense not in senses]
        verbs = ["avoid", *(verb for verb in others if stem(verb) != stem(command.split()[0]))]
        cosine = self.cosines(command, [own])[0]
        decoys = self.cosines(command, [" ".join([verb, *things]) for verb in verbs])
        return bool(cosine > max(decoys[0], decoys.mean() + MIN_STANDARD_SCORE * decoys.std()))
