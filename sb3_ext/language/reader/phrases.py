"""A clause or an event's description as a verb and the things that it acts on."""

import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sb3_ext.language.reader import vocabulary
from sb3_ext.language.reader.vocabulary import (
    DETERMINERS,
    RELATIONS,
    attribute_family,
    is_gerund,
    is_past,
    name_stem,
    stem,
    word_set,
)

_TOKEN = re.compile(r"(?<![^\s(])-\d+|\d+(?:[.,-]\d+)+|[^\s!-/:-@\[-`{-~]+|[.,;:!?()\n&/+<>=~]")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("[\u2018\u2019\u02bc`]", "'"),
        ("[\u201c\u201d\u00ab\u00bb\ufeff\u200b]", " "),
        ("[\u2010\u2011]", "-"),
        ("-{1,2}>|=>|\u2192", " then "),
        ("[\u2013\u2014]| - |--", " , "),
        (r"\b(can'?t|cannot|won'?t)\b", "must not"),
        (r"\b(do|does|did|must|should|is|are|have|has)n'?t\b", r"\1 not"),
        (r"\blet'?s\b", "let us"),
        (r"'ve\b", " have"),
        (r"'re\b", " are"),
        (r"\bi'm\b", "i am"),
        (r"\b(it|that|he|she|there|here|what)'s\b", r"\1 is"),
        (r"'(s|ll|d)\b", ""),
        (r"\b(right )?(next to|adjacent to|close to|beside)\b", "beside"),
        (r"\b(left|right)[ -]?(hand|most)\b", r"\1"),
        (r"\b(up|down)wards?\b", r"\1"),
        (r"\bw/o\b", "without"),
        (r"\bthe way out\b", "the exit"),
        (r"\b(?:have|take) a (?:quick )?(look|peek)\b", r"\1"),
        (r"\bas soon as(?! possible| you can\b)|\bthe moment(?= you)", "once"),
        (r"\bhalf a dozen\b", "six"),
        (r"\b(\w+) (?:of|with|in) (?:the )?(?:same|matching) colou?r\b", r"matching \1"),
        (r"\btowards?\b", "to"),
        (r"\bon top of\b", "on"),
        (r"\bin front of\b", "infront"),
    ]
]
_AUXILIARIES = word_set("is are was were be been being has have had gets")
_CAUSATIVES = frozenset(map(stem, word_set("get give have need want like let take")))
_FORCES = frozenset(map(stem, word_set("push pull pop pry prise throw swing force kick slide fling slam yank")))
_PARTICLES = word_set("up down on off in out open shut closed away over together going burning")
_PATH_WORDS = word_set("over on through up down across along")
_LONGEST_VERB = max(map(len, vocabulary.VERBS))


def tokens(text: str) -> list[str]:
    """Lower-case words and punctuation, with contractions written out."""
    text = "\n".join(" ".join(line.split()) for line in unicodedata.normalize("NFKC", text).casefold().splitlines())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _TOKEN.findall(text)


@dataclass(frozen=True)
class Thing:
    """A noun phrase, with the relation of the preposition before it. A direct object has none."""

    relation: str | None
    words: tuple[str, ...]

    @cached_property
    def stems(self) -> tuple[str, ...]:
        return tuple(map(name_stem, self.words))

    @cached_property
    def nouns(self) -> tuple[str, ...]:
        """The stems that are not attributes. The "stone" of "mined stone" is a noun."""
        nouns = tuple(word for word in self.stems if not attribute_family(word))
        return nouns or tuple(word for word in self.stems[-1:] if attribute_family(word) in ("material", "colour"))

    @cached_property
    def attributes(self) -> frozenset[str]:
        return frozenset(self.stems).difference(self.nouns)

    def without(self, stems: Container[str]) -> "Thing":
        return replace(self, words=tuple(word for word in self.words if name_stem(word) not in stems))


@dataclass(frozen=True)
class Phrase:
    """A verb, as stems, and its things. "The lava" has no verb, and "was hit by a car" is passive."""

    things: tuple[Thing, ...]
    verb: tuple[str, ...] = ()
    verb_text: str = ""
    particle: str | None = None  # the "up" of "went up"
    passive: bool = False

    @cached_property
    def stems(self) -> frozenset[str]:
        return frozenset(word for thing in self.things for word in thing.stems)


def analyse(words: Sequence[str], verbs: Container[str] = ()) -> Phrase:
    """The phrase that `words` make. `verbs` has the stems of verbs beyond the vocabulary's."""
    words, passive = verb_first(list(words), verbs)
    if not words or words[0] in DETERMINERS or (words[0] in RELATIONS and words[0] != "down"):
        return noun_phrase(words)
    if words[0] == "left":
        words[0] = "leave"
    elif stem(words[0]) in ("fall", "fel") and words[0].startswith("fell") and words[1:] and words[1] not in RELATIONS:
        words[:1] = ["chop", "down"]
    words = _join_particle(words)
    if stem(words[0]) in _FORCES and words[1:2] in (["open"], ["shut"], ["closed"]):  # "pry open", "push closed"
        words = words[1:]
    length, verb = _leading_verb(words)
    particle = next((word for word in words[1 : length + 1] if word in vocabulary.OPPOSITE_PARTICLES), None)
    passive |= words[length : length + 1] == ["by"] and is_past(words[0])
    return Phrase(_things(words[length:]), verb, " ".join(words[:length]), particle, passive)


def noun_phrase(words: Sequence[str]) -> Phrase:
    """`words` as things with no verb."""
    return Phrase(_things(words))


def verb_first(words: list[str], verbs: Container[str] = ()) -> tuple[list[str], bool]:
    """Turns "the door is opened" and "get the door open" into "open the door", and says if the agent is acted on."""
    if len(words) < 2:
        return words, False
    if words[1] in ("yourself", "me", "us") and len(words) > 2:
        words = ["fetch" if stem(words[0]) == "bring" and words[1] != "yourself" else words[0], *words[2:]]
    if stem(words[0]) in ("go", "do") and is_gerund(words[1]):  # "go mining for iron"
        return words[1:], False
    if (words[0] in _AUXILIARIES or stem(words[0]) == "get") and (is_past(words[1]) or words[1] in ("hit", "hurt")):
        if ("get", stem(words[1])) in vocabulary.VERBS and "by" not in words:
            return ["get", *words[1:]], False
        if len(words) == 2 or words[2] in RELATIONS:
            return words[1:], True
    if words[-2] in ("need", "needs") and len(words) > 2:  # "the plant needs watering"
        return [words[-1], *words[:-2]], False
    if words[-2] == "get" and is_past(words[-1]):  # "the food does not get burnt"
        return [words[-1], *words[:-2]], False
    start = next((i for i in range(1, len(words) - 1) if words[i] in _AUXILIARIES), None)
    if start is not None:
        stop = next((i for i in range(start, len(words)) if words[i] not in _AUXILIARIES), start)
        subject, state, rest = words[:start], words[stop], words[stop + 1 :]
        if state in ("on", "off") and not rest:
            return ["turn", state, *subject], False
        if state in RELATIONS:
            return ["put", *subject, state, *rest], False
        return ["kill" if state == "dead" else state, *subject, *rest], False
    return _late_verb_first(words, verbs)


def _late_verb_first(words: list[str], verbs: Container[str]) -> tuple[list[str], bool]:
    """The cases with no auxiliary: "key collected", "let the food burn", "give it a pull", "a ghost hits you"."""

    def is_verb(word: str) -> bool:
        return stem(word) in vocabulary.VERB_STEMS or stem(word) in verbs

    causes = stem(words[0]) == "let" or (stem(words[0]) == "make" and words[1] in ("the", "any"))
    light = causes or stem(words[0]) in _CAUSATIVES
    has_subject = words[0] in DETERMINERS or not (is_past(words[0]) or is_verb(words[0]) or words[1] in DETERMINERS)
    for i in range(1 + light, len(words)):
        word, before, after = words[i], words[light:i], words[i + 1 :]
        if light and not after and words[i - 1] in ("a", "an", "some", "good", "quick"):
            acts = stem(word) in verbs or stem(words[0]) == "give" or vocabulary.means((stem(word),), "sleep")
            return ([word, *(other for other in before if other not in ("a", "an"))] if acts else words), False
        if words[i - 1] in DETERMINERS or words[i - 1] in RELATIONS or not (light or has_subject):
            continue
        if after == ["you"] and is_verb(word):
            return [word, "by", *before], True
        finite = (words[0] in DETERMINERS or causes) and stem(word) in verbs
        if causes and word == "fall" and not after:
            return ["drop", *before], False
        if (is_past(word) or finite or (light and word in ("open", "shut"))) and (not after or after[0] in RELATIONS):
            return [word, *before, *after], False
    return words, False


def _join_particle(words: list[str]) -> list[str]:
    """Turns "pick the key up" into "pick up the key"."""
    for i in range(2, len(words)):
        following = words[i + 1] if i + 1 < len(words) else "again"
        leads_on = following == "of" or (following == "to" and words[i] in _PATH_WORDS and words[i - 1] == "way")
        stands_alone = following == "again" or (following in RELATIONS and not leads_on)
        if words[i] in _PARTICLES and stands_alone and words[i - 1] not in DETERMINERS and words[1] not in RELATIONS:
            return [words[0], words[i], *words[1:i], *words[i + 1 :]]
    return words


def _leading_verb(words: list[str]) -> tuple[int, tuple[str, ...]]:
    """The longest known verb at the start of `words`, else the first word: how many words it takes, and its stems."""

    def is_skipped(i: int) -> bool:
        leads_to = words[i] in _PATH_WORDS and words[i + 1 : i + 2] == ["to"] and stem(words[0]) != "climb"
        return leads_to or words[i] in DETERMINERS or words[i] in ("back", "single")

    kept = [0, *(i for i in range(1, len(words)) if not is_skipped(i))][:_LONGEST_VERB]
    for n in range(len(kept), 1, -1):
        if (verb := tuple(stem(words[i]) for i in kept[:n])) in vocabulary.VERBS:
            return kept[n - 1] + 1, verb
    return 1, (stem(words[0]),)


def _things(words: Sequence[str]) -> tuple[Thing, ...]:
    things = [Thing(None, ())]
    for i, word in enumerate(words):
        last = things[-1]
        is_label = word == "a" and bool(last.words) and (i + 1 == len(words) or words[i + 1] in RELATIONS)
        if word in RELATIONS:
            # Of two prepositions, as in "over to", the last one tells.
            away = word == "of" and i > 0 and words[i - 1] in ("out", "off")
            things.append(Thing("from" if away else RELATIONS[word], ()))
        elif word not in DETERMINERS or is_label:
            things[-1] = Thing(last.relation, (*last.words, word))
        elif last.words:
            things.append(Thing(None, ()))
    return tuple(thing for thing in things if thing.words)
