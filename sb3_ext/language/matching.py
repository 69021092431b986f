"""Which event a clause means: by the events' own words and everyday synonyms, else by a sentence model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from enum import IntEnum
from functools import lru_cache

import numpy as np

from sb3_ext.errors import InputError
from sb3_ext.language import vocabulary
from sb3_ext.language.phrases import Phrase, Thing, analyse, noun_phrase, tokens
from sb3_ext.language.sentence_model import embed_sentences
from sb3_ext.language.vocabulary import (
    DETERMINERS,
    LOOSE_SENSES,
    NAME_GROUPS,
    PLAIN_RELATIONS,
    SURE_SENSES,
    attribute_family,
    means,
    name_stem,
    stem,
)

MIN_NAME_COSINE = 0.62
MIN_ACTION_COSINE = 0.7
MIN_LEAD = 0.04

Words = Sequence[str]


class Agreement(IntEnum):
    """How well two verbs agree."""

    DIFFERENT = 0
    UNKNOWN = 1
    LOOSE = 2
    SYNONYM = 3
    SAME = 4


@dataclass(frozen=True)
class Event:
    """A description and its analysis."""

    description: str
    words: tuple[str, ...]
    phrase: Phrase

    @property
    def kind(self) -> tuple[tuple[str, ...], ...]:
        """What is left without the attributes: "opened the red door" and "opened the blue door" are of one kind."""
        return self.phrase.verb, *(thing.nouns for thing in self.phrase.things)

    @property
    def is_mishap(self) -> bool:
        return self.phrase.passive or means(self.phrase.verb, "touch", "die", "take damage", "damage", "burn")


@dataclass
class Fit:
    """How a clause lines up with an event that it does not contradict."""

    event: Event
    verb: Agreement
    open_names: list[tuple[str, str]] = field(default_factory=list)  # the clause's and the event's: are they one?
    unsaid: int = 0  # how many of the event's words the clause leaves out
    asides: int = 0  # how many of the clause's words the event leaves out

    @property
    def is_settled(self) -> bool:
        return self.verb >= Agreement.LOOSE and not self.open_names

    @property
    def rank(self) -> tuple[int, int, int]:
        return -self.asides, self.verb, -self.unsaid


class EventIndex:
    """A set of descriptions, analysed once. A search gives the events that fit best: none, one, or several that tie."""

    def __init__(self, descriptions: Sequence[str]) -> None:
        self.events = [_event(description) for description in dict.fromkeys(descriptions)]
        self._by_key: dict[tuple[str, ...], list[Event]] = {}
        self._by_names: dict[frozenset[str], list[Event]] = {}
        self._attributes: dict[str, set[str]] = {}  # of each noun
        for event in self.events:
            self._by_key.setdefault(_key(event.words), []).append(event)
            self._by_names.setdefault(event.phrase.stems, []).append(event)
            for thing in event.phrase.things:
                for noun in thing.nouns:
                    self._attributes.setdefault(noun, set()).update(thing.attributes)
        self._verbs = {event.phrase.verb[0] for event in self.events if event.phrase.verb}
        self._names = {word for event in self.events for word in event.phrase.stems}
        self._name_groups = {group for noun in self._attributes for group in NAME_GROUPS.get((noun,), ())}
        self._stems = {word for key in self._by_key for word in key}
        self._text = "".join(f" ^ {' '.join(key)} $ " for key in self._by_key)
        self._cached_by_synonyms = lru_cache(maxsize=1024)(self._by_synonyms)

    def is_verb(self, word: str) -> bool:
        """Whether `word` can be a verb."""
        return stem(word) in self._verbs or stem(word) in vocabulary.VERB_STEMS

    def is_noun(self, word: str) -> bool:
        """Whether `word` names a thing of the events."""
        noun = name_stem(word)
        return noun in self._attributes or not self._name_groups.isdisjoint(NAME_GROUPS.get((noun,), ()))

    def quotes(self, words: Words, start: int, stop: int) -> bool:
        """Whether `words[start:stop]` are part of a description here, as "and" is of "mixed flour and water"."""
        inner = _key(words[start:stop])
        if not inner or not self._stems.issuperset(inner):
            return False
        before = _key(words[max(start - 2, 0) : start + 1])[-2:-1]
        after = _key(words[stop : stop + 2])[:1]
        return any(
            f" {' '.join([*left, *inner, *right])} " in self._text
            for left in (before, "^")
            for right in (after, "$")
            if left and right
        )

    def exactly(self, words: Words) -> list[Event]:
        """The events whose description is `words`, but for tense, number and articles."""
        found = self._by_key.get(_key(words), [])
        return [event for event in found if event.words[1:] == tuple(words[1:])] or found

    def by_own_words(self, words: Words, *, forbidden: bool) -> list[Event]:
        """The events that `words` mean, where that can be told with no model."""
        return self.exactly(words) or self._cached_by_synonyms(tuple(words), forbidden)

    def _by_synonyms(self, words: Words, forbidden: bool) -> list[Event]:
        clause = self._analyse(words)
        # An event that the clause names in full is the best, and trying those first is far quicker.
        named = self._by_names.get(clause.stems, []) if clause.things else []
        fits = [fit for fit in self._fits(clause, named, forbidden) if fit.verb >= Agreement.SYNONYM]
        return _best([fit for fit in fits or self._fits(clause, self.events, forbidden) if fit.is_settled])

    def by_model(self, words: Words, model: str, *, forbidden: bool) -> list[Event]:
        """The events that `words` paraphrase. The model judges only the verbs and names that the vocabulary lacks."""
        clause = self._analyse(words)
        judge = _Judge(model)
        scored = [(judge.score(clause, fit), fit) for fit in self._fits(clause, self.events, forbidden)]
        top = max((score for score, _ in scored), default=0.0)
        return _best([fit for score, fit in scored if score > max(top - MIN_LEAD, 0)])

    def nearest(self, words: Words) -> list[str]:
        """The three descriptions that are most like `words`, for messages."""
        clause, text = self._analyse(words), " ".join(words)[:200]

        def overlap(event: Event) -> float:
            shared = len(clause.stems & event.phrase.stems) + (clause.verb == event.phrase.verb) / 2
            return shared - len(event.phrase.stems - clause.stems) / 8 if shared else -1.0

        close = sorted(self.events, key=overlap, reverse=True)[:40]
        close.sort(key=lambda e: (overlap(e), SequenceMatcher(None, text, e.description).ratio()), reverse=True)
        return [event.description for event in close[:3]]

    def _analyse(self, words: Words) -> Phrase:
        """The clause's phrase, without the words that do not change its meaning."""
        clause = analyse(words, self._verbs)
        first = words[0]
        takes_object = len(words) > 1 and (words[1] in DETERMINERS or self.is_verb(first))
        is_name = (self.is_noun(first) or vocabulary.is_attribute(first)) and stem(first) not in self._verbs
        if clause.verb_text.split()[:1] == [first] and is_name and not takes_object:
            clause = noun_phrase(words)
        idle = (vocabulary.ADVERBS | vocabulary.ADJECTIVES) - self._names
        portions = vocabulary.PORTIONS - self._names
        things: list[Thing] = []
        for thing in (thing.without(idle) for thing in clause.things):
            if things and thing.relation == "of" and portions.issuperset(things[-1].stems):  # "a pinch of salt"
                thing = replace(thing, relation=things.pop().relation)
            elif things and thing.words and self._describes(thing.without(("side",)), things[-1]):
                last = things.pop()  # "the ladder on the left"
                thing = Thing(last.relation, (*thing.without(("side",)).words, *last.without(("made",)).words))
            if len(thing.words) > 1 and thing.stems[-1] in portions:  # "the goal square"
                thing = replace(thing, words=thing.words[:-1])
            if thing.stems == ("green", "goal") and not self._attributes.get("goal"):  # as MiniGrid's missions say
                thing = thing.without(("green",))
            if thing.words:
                things.append(thing)
        return replace(clause, things=tuple(things))

    def _describes(self, thing: Thing, other: Thing) -> bool:
        """Whether `thing` is nothing but attributes that the events give to `other`."""
        known = any(self._attributes.get(noun, set()).issuperset(thing.stems) for noun in other.nouns)
        return known and bool(thing.words) and thing.relation in ("at", "in", "of", "from")

    def _fits(self, clause: Phrase, events: Iterable[Event], forbidden: bool) -> list[Fit]:
        if not (clause.verb or (forbidden and clause.things)):
            return []
        fits = [Fit(event, verb) for event in events if (verb := self._agreement(clause, event, forbidden))]
        # To drop "with the red key" from a prohibition would forbid more than was said.
        return [fit for fit in fits if self._line_up(clause, fit, forbidden) and not (forbidden and fit.asides)]

    def _agreement(self, clause: Phrase, event: Event, forbidden: bool) -> Agreement:
        ours, theirs = clause.verb, event.phrase.verb
        if not ours or (forbidden and clause.things and ours == ("touch",) != theirs):
            # One who avoids the skull may well pass it.
            evades = means(theirs, "pass", "leave") or theirs in (("avoid",), (stem("dodge"),))
            return Agreement.DIFFERENT if evades else Agreement.LOOSE
        if clause.particle and vocabulary.OPPOSITE_PARTICLES[clause.particle] == event.phrase.particle:
            return Agreement.DIFFERENT
        if clause.passive != event.phrase.passive:  # "get hit by a car" is "collided with a car", not "killed a car"
            active = theirs if clause.passive else ours
            return Agreement.LOOSE if forbidden and means(active, "touch") else Agreement.DIFFERENT
        if ours == theirs:
            return Agreement.SAME
        moves_object = ours in vocabulary.MOVING_VERBS and any(thing.relation is None for thing in clause.things[:1])
        if moves_object and means(theirs, "reach", "enter", "touch"):
            return Agreement.DIFFERENT
        senses = SURE_SENSES.get(theirs, set())
        if senses & SURE_SENSES.get(ours, set()):
            return Agreement.SYNONYM
        if senses & LOOSE_SENSES.get(ours, set()):
            return Agreement.LOOSE
        if not senses and LOOSE_SENSES.get(theirs, set()) & SURE_SENSES.get(ours, set()):
            return Agreement.LOOSE
        is_another = ours[:1] != theirs[:1] and (ours[0] in self._verbs or ours[0] in self._names)
        if is_another or (senses and ours in vocabulary.VERBS) or _undoes(ours, theirs) or _undoes(theirs, ours):
            return Agreement.DIFFERENT
        return Agreement.LOOSE if _moves_alike(clause, event, forbidden) else Agreement.UNKNOWN

    def _line_up(self, clause: Phrase, fit: Fit, forbidden: bool) -> bool:
        """Pairs the clause's things with the event's, filling in `fit`. False if the two cannot mean the same."""
        event = fit.event.phrase
        if not clause.things:
            fit.unsaid = len(event.stems)
            return not event.things or fit.verb >= Agreement.SYNONYM
        any_role = not clause.verb or (forbidden and fit.event.is_mishap and len(event.things) == 1)
        unpaired = list(event.things)
        pairs: list[tuple[Thing, Thing]] = []
        for thing in clause.things:
            partner = next((other for other in unpaired if _share_a_name(thing, other)), None)
            if partner is None and (thing.relation != "with" or not pairs):
                partner = next((other for other in unpaired if _same_role(thing, other, not pairs)), None)
                if pairs and partner and partner.relation is None:
                    partner = None
            if partner is None:
                if (not pairs and (event.things or thing.relation is None)) or not self._is_aside(thing, event):
                    return False
                fit.asides += len(thing.words)
                continue
            alone = len(clause.things) == len(event.things) == 1
            if not (any_role or _same_role(thing, partner, alone)) or not self._compare(thing, partner, fit):
                return False
            unpaired.remove(partner)
            pairs.append((thing, partner))
        fit.unsaid += sum(len(thing.words) for thing in unpaired)
        if len(pairs) > 1 and pairs[0][1].relation and any(a.relation and not b.relation for a, b in pairs[1:]):
            return pairs[1][0].relation == "with"  # "load the truck with a box", but not "put the box on the ball"
        # "Put the ball" is not "put the ball next to the key", nor "put the belt" "put a box on the belt".
        return any_role or all(thing.relation in ("at", "in", "to", "of", "with", "from", "by") for thing in unpaired)

    def _compare(self, ours: Thing, theirs: Thing, fit: Fit) -> bool:
        """Whether two things may be one, noting in `fit` what a model has to confirm."""
        # Events that name both a gate and a door mean two things; "the food" may still be the meal.
        is_general = not vocabulary.GENERAL_NOUNS.isdisjoint([*ours.stems, *theirs.stems])
        is_another = ours.stems[-1] in self._names - set(theirs.stems) and not is_general
        if _are_synonyms(ours.stems, theirs.stems) and not is_another:
            fit.unsaid += ours.stems != theirs.stems
            return True
        for attribute in ours.attributes - set(theirs.stems):
            if not self._may_ignore(attribute, theirs):
                return False
            fit.asides += attribute_family(attribute) not in vocabulary.DESCRIPTIVE_FAMILIES
        extra = ours.without({*theirs.stems, *ours.attributes})
        missing = theirs.without({*ours.stems, *theirs.attributes})
        fit.unsaid += len(theirs.attributes - set(ours.stems))
        if not extra.words:
            fit.unsaid += len(missing.words)
            return not set(ours.stems).isdisjoint(theirs.stems)
        if not missing.words or not self._names.isdisjoint(extra.stems):
            return False
        if _are_synonyms(extra.stems, missing.stems) or _are_synonyms(extra.stems, missing.stems[-1:]):
            return True
        fit.open_names.append((" ".join(extra.words), " ".join(missing.words)))
        return not (extra.stems in NAME_GROUPS and missing.stems in NAME_GROUPS)

    def _may_ignore(self, attribute: str, thing: Thing) -> bool:
        """Whether an attribute that an event does not give to `thing` may be passed over."""
        family = attribute_family(attribute)
        if family in map(attribute_family, thing.attributes):
            return False
        known = {other for noun in thing.nouns for other in self._attributes[noun]}
        # "Drop the red key" is "dropped a key" where there is a red key; "the heavy door", where doors have no weight.
        is_idle = family in vocabulary.DESCRIPTIVE_FAMILIES and family not in map(attribute_family, known)
        return attribute in known or is_idle

    def _is_aside(self, thing: Thing, event: Phrase) -> bool:
        """Whether a phrase that the event lacks, such as "with the knife", leaves the meaning as it is."""
        strange = [word for word in thing.words if name_stem(word) not in self._names]
        if len(strange) > 2 or any(vocabulary.is_gerund(word) or vocabulary.is_past(word) for word in strange):
            return False  # it may hide a clause
        if thing.relation == "with" or (thing.relation in ("in", "to") and means(event.verb, "add")):
            return True
        if thing.attributes or not thing.nouns:
            return False
        if not any(map(self.is_noun, thing.words)):
            return thing.relation in ("at", "from", "in", "of")
        place_matters = means(event.verb, "pick up", "drop", "put", "throw", "reach")  # "drop the key in the lava"
        return thing.relation in ("at", "from") or (thing.relation == "in" and not place_matters)


@lru_cache(maxsize=16)
def index_events(descriptions: tuple[str, ...]) -> EventIndex:
    """The index of a set of descriptions, built once."""
    if not descriptions:
        raise InputError("there are no events to read the instruction against")
    return EventIndex(descriptions)


def _undoes(verb: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return bool(verb and other) and verb[0] in (stem(prefix + other[0]) for prefix in ("un", "de", "dis"))


def _moves_alike(clause: Phrase, event: Event, forbidden: bool) -> bool:
    """Whether a preposition tells what an unknown verb does: "amble to the door", "shimmy up the ladder"."""
    relation = clause.things[0].relation if clause.things else None
    verb = event.phrase.verb
    return (
        (relation == "to" and means(verb, "reach"))
        or (relation == "in" and forbidden and means(verb, "touch", "enter"))
        or (
            clause.particle is not None
            and clause.particle == event.phrase.particle
            and means(verb, "ascend", "descend")
        )
    )


def _event(description: str) -> Event:
    words = [word for word in tokens(description) if word not in ".,;:!?()\n"]
    for subject in (["the", "agent"], ["the", "player"], ["agent"], ["player"], ["you"], ["i"]):
        if words[: len(subject)] == subject and len(words) > len(subject):
            del words[: len(subject)]
    return Event(description, tuple(words), analyse(words))


def _key(words: Words) -> tuple[str, ...]:
    """Stems without articles. The "a" that ends "shelf a" is no article."""
    last = len(words) - 1
    return tuple(stem(w) for i, w in enumerate(words) if w not in ("a", "an", "the") or (w == "a" and i == last > 0))


def _best(fits: list[Fit]) -> list[Event]:
    """The closest fits. One that leaves words unsaid must stand alone, since "the key" may be either of two."""
    if not fits:
        return []
    best = max(fits, key=lambda fit: fit.rank)
    if best.unsaid:
        return [
            fit.event for fit in fits if fit.asides == best.asides and fit.verb >= min(best.verb, Agreement.SYNONYM)
        ]
    return [fit.event for fit in fits if fit.rank == best.rank]


def _are_synonyms(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return not NAME_GROUPS.get(one, set()).isdisjoint(NAME_GROUPS.get(other, ()))


def _share_a_name(ours: Thing, theirs: Thing) -> bool:
    return not set(ours.nouns).isdisjoint(theirs.stems) or _are_synonyms(ours.nouns, theirs.nouns)


def _same_role(ours: Thing, theirs: Thing, alone: bool) -> bool:
    """Whether two prepositions agree. For a thing that stands `alone`, "collide with it" is "hit it"."""
    relations = {ours.relation, theirs.relation}
    alike = {*PLAIN_RELATIONS, "with"} if alone else PLAIN_RELATIONS
    return len(relations) == 1 or relations <= alike or relations == {"by", "beside"}


class _Judge:
    """Asks a sentence model whether two names, or two actions, are the same."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._vectors: dict[str, np.ndarray] = {}

    def score(self, clause: Phrase, fit: Fit) -> float:
        """The least cosine among the open questions of `fit`; zero if the answer to one is no."""
        cosines = [float(self._cosines(ours, [theirs])[0]) for ours, theirs in fit.open_names]
        if min(cosines, default=1.0) < MIN_NAME_COSINE:
            return 0.0
        return min([*cosines, 1.0 if fit.verb >= Agreement.LOOSE else self._action_cosine(clause, fit.event.phrase)])

    def _action_cosine(self, clause: Phrase, event: Phrase) -> float:
        """Any two verbs look alike beside one object, so the event's must also beat every other everyday verb."""
        thing = "".join(f" the {' '.join(first.without(first.attributes).words)}" for first in event.things[:1])
        senses = SURE_SENSES.get(event.verb, set())
        own = [event.verb_text, *(verb for sense in sorted(senses) for verb in vocabulary.SENSES[sense][0][:6])]
        related = senses | SURE_SENSES.get(clause.verb, set())
        rivals = ["avoid", *(sure[0] for sense, (sure, _) in enumerate(vocabulary.SENSES) if sense not in related)]
        cosine = float(self._cosines(clause.verb_text + thing, [verb + thing for verb in own]).max())
        if cosine < MIN_ACTION_COSINE:
            return 0.0
        return cosine if cosine > self._cosines(clause.verb_text + thing, [v + thing for v in rivals]).max() else 0.0

    def _cosines(self, text: str, others: Sequence[str]) -> np.ndarray:
        if new := [each for each in dict.fromkeys([text, *others]) if each not in self._vectors]:
            self._vectors.update(zip(new, embed_sentences(self._model, new), strict=True))
        return np.stack([self._vectors[other] for other in others]) @ self._vectors[text]
