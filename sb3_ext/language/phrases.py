"""A clause or an event's description as a verb and the things that it acts on."""

import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property

from sb3_ext.language import vocabulary
from sb3_ext.language.vocabulary import AT, DETERMINERS, RELATIONS, attribute_family, is_past, stem, word_set

_TOKEN = re.compile(r"\d+(?:[.,]\d+)+|[^\s!-/:-@\[-`{-~]+|[.,;:!?()\n&/+<>=]")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("[\u2018\u2019\u02bc`]", "'"),
        ("[\u201c\u201d\u00ab\u00bb\ufeff\u200b]", " "),
        ("-{1,2}>|=>|\u2192", " then "),
        ("[\u2013\u2014]| -{1,2} ", " , "),
        (r"\b(can'?t|cannot|won'?t)\b", "must not"),
        (r"\b(do|does|did|must|should|is|are|have|has)n'?t\b", r"\1 not"),
        (r"'ve\b", " have"),
        (r"'re\b", " are"),
        (r"\b(it|that|he|she|there)'s\b", r"\1 is"),
        (r"'(s|ll|d)\b", ""),
        (r"\b(next|adjacent|close|right next) to\b|\bright (beside|by)\b", "beside"),
        (r"\bon top of\b", "on"),
        (r"\bin front of\b", "infront"),
        (r"\bgreen goal\b", "goal"),  # MiniGrid's missions say so of a goal that has no other colour
    ]
]
_AUXILIARIES = word_set("is are was were be been being has have had gets got get must should needs need to")
_LINKING_VERBS = word_set("is are was were be been being gets")
_LIGHT_VERBS = frozenset(map(stem, "get give have need want let take do make go".split()))
_PARTICLES = word_set("up down on off in out open shut away over together")
_SUBJECTS = word_set("agent player robot i you")
_LONGEST_VERB = max(map(len, vocabulary.VERBS))


def tokens(text: str) -> list[str]:
    """Lower-case words and punctuation, with contractions written out."""
    text = "\n".join(unicodedata.normalize("NFKC", text).casefold().splitlines())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _TOKEN.findall(text)


@dataclass(frozen=True)
class Thing:
    """A noun phrase, with the relation of the preposition before it; a direct object has none."""

    relation: str | None
    words: tuple[str, ...]
    stems: tuple[str, ...]

    @cached_property
    def nouns(self) -> tuple[str, ...]:
        """The stems that are not attributes. The "stone" of "mined stone" is a noun."""
        nouns = tuple(word for word in self.stems if not attribute_family(word))
        return nouns or tuple(word for word in self.stems[-1:] if attribute_family(word) in ("material", "colour"))

    @cached_property
    def attributes(self) -> frozenset[str]:
        return frozenset(word for word in self.stems if attribute_family(word))


@dataclass(frozen=True)
class Phrase:
    """A verb, as stems, and its things. The verb is empty in "the lava"; `particle` is the "up" of "went up"."""

    verb: tuple[str, ...]
    verb_text: str
    particle: str | None
    things: tuple[Thing, ...]
    passive: bool = False

    @cached_property
    def stems(self) -> tuple[str, ...]:
        return tuple(word for thing in self.things for word in thing.stems)


def analyse(words: Sequence[str], verbs: Container[str] | None = None) -> Phrase:
    """The phrase that `words` make. With `verbs`, the stems of the events' verbs, it is a clause; else a description."""
    words = list(words)
    while len(words) > 1 and (words[0] in _SUBJECTS or (words[0] == "the" and words[1] in _SUBJECTS)):
        if words[0] == "the" and len(words) == 2:
            break
        words = words[1:]
    words, passive = _verb_first(words, verbs)
    if not words or words[0] in DETERMINERS or words[0] in RELATIONS.keys() - {"down"}:
        return Phrase((), "", None, _things(words))
    if words[0] == "left" and (verbs is None or (len(words) > 1 and words[1] in DETERMINERS)):
        words[0] = "leave"
    words = _join_particle(words)
    length, verb = _leading_verb(words)
    if words[0] == "fell" and len(words) > 1 and words[1] not in RELATIONS:
        verb = (stem("chop"), "down")
    particle = next((word for word in words[1 : length + 1] if word in vocabulary.OPPOSITE_PARTICLES), None)
    passive |= length < len(words) and words[length] == "by" and is_past(words[0])
    return Phrase(verb, " ".join(words[:length]), particle, _things(words[length:]), passive)


def noun_phrase(words: Sequence[str]) -> Phrase:
    """`words` as things with no verb."""
    return Phrase((), "", None, _things(words))


def _verb_first(words: list[str], verbs: Container[str] | None) -> tuple[list[str], bool]:
    """Turns "the door is opened" and "get the door open" into "open the door". True means "get hit", not "hit"."""

    def is_verb(word: str) -> bool:
        return stem(word) in vocabulary.VERB_STEMS or (verbs is not None and stem(word) in verbs)

    if len(words) < 2:
        return words, False
    if (words[0] in _LINKING_VERBS or stem(words[0]) == "get") and (is_past(words[1]) or words[1] in ("hit", "hurt")):
        if (stem("get"), stem(words[1])) in vocabulary.VERBS and "by" not in words:
            return ["get", *words[1:]], False
        if len(words) == 2 or words[2] in RELATIONS:
            return words[1:], True
    for i in range(1, len(words) - 1):
        if words[i] in _AUXILIARIES and words[i] != "to":
            j = next((j for j in range(i, len(words)) if words[j] not in _AUXILIARIES), i)
            if _LINKING_VERBS.intersection(words[i:j]):
                if words[j] in ("on", "off"):
                    return ["turn", words[j], *words[:i], *words[j + 1 :]], False
                if words[j] in RELATIONS:
                    return ["put", *words[:i], *words[j:]], False
                return ["kill" if words[j] == "dead" else words[j], *words[:i], *words[j + 1 :]], False
    light = stem(words[0]) in _LIGHT_VERBS
    verbless = words[0] in DETERMINERS or not (is_verb(words[0]) or is_past(words[0]) or words[1] in DETERMINERS)
    for i in range(1, len(words)):
        ends = i + 1 == len(words) or words[i + 1] in RELATIONS
        before = words[i - 1]
        if words[i + 1 : i + 2] == ["you"] and is_verb(words[i]) and before not in DETERMINERS:
            return [words[i], "by", *words[light:i]], True
        if verbless and ends and is_past(words[i]) and before not in DETERMINERS and before not in RELATIONS:
            return [words[i], *words[:i], *words[i + 1 :]], False
        if light and ends and verbs is not None and i > 1:
            state = is_past(words[i]) or words[i] in ("open", "shut") or words[0] == "let"
            action = before in ("a", "an", "some") and (stem(words[i]) in verbs or words[0] == "give")
            if action or (state and is_verb(words[i]) and before not in DETERMINERS):
                return [words[i], *words[1 : i - action], *words[i + 1 :]], False
    return words, False


def _join_particle(words: list[str]) -> list[str]:
    """Turns "pick the key up" into "pick up the key"."""
    for i in range(2, len(words)):
        stands_alone = i + 1 == len(words) or (words[i + 1] in RELATIONS and words[i + 1] != "of")
        if words[i] in _PARTICLES and stands_alone and words[i - 1] not in DETERMINERS and words[1] not in RELATIONS:
            return [words[0], words[i], *words[1:i], *words[i + 1 :]]
    return words


def _leading_verb(words: list[str]) -> tuple[int, tuple[str, ...]]:
    """The longest known verb at the start of `words`, else the first word: how many words it takes, and its stems."""
    kept = [i for i, word in enumerate(words) if i == 0 or word not in DETERMINERS | {"back"}][:_LONGEST_VERB]
    for n in range(len(kept), 1, -1):
        if (verb := tuple(stem(words[i]) for i in kept[:n])) in vocabulary.VERBS:
            return kept[n - 1] + 1, verb
    return 1, (stem(words[0]),)


def _things(words: Sequence[str]) -> tuple[Thing, ...]:
    groups: list[tuple[str | None, list[str]]] = [(None, [])]
    for i, word in enumerate(words):
        relation, group = groups[-1]
        is_label = word == "a" and bool(group) and (i + 1 == len(words) or words[i + 1] in RELATIONS)
        if word in RELATIONS:
            if group:
                groups.append((RELATIONS[word], []))
            elif word != "of" or words[i - 1] == "out":
                # Of two prepositions, as in "over to" and "out of", the last one tells.
                groups[-1] = ("from" if word == "of" else RELATIONS[word], group)
        elif word in DETERMINERS and not is_label:
            if group:
                groups.append((AT, []))
        elif word != "back" or words[i - 1 : i] == ["the"]:
            group.append(word)
    things = []
    for relation, group in groups:
        if meant := [word for word in group if stem(word) not in vocabulary.EMPTY_WORDS]:
            stems = tuple(vocabulary.SAME_WORD.get(stem(word), stem(word)) for word in meant)
            things.append(Thing(relation, tuple(meant), stems))
    return tuple(things)
