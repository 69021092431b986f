"""Which event a clause means: by the events' own words and everyday synonyms, else by a sentence model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

import numpy as np

from sb3_ext.errors import InputError
from sb3_ext.language import vocabulary
from sb3_ext.language.phrases import Phrase, Thing, analyse, noun_phrase, tokens
from sb3_ext.language.sentence_model import embed_sentences
from sb3_ext.language.vocabulary import AT, CONTACT, LOOSE_SENSES, SURE_SENSES, attribute_family, stem

# How well two verbs agree.
SAME, SYNONYM, LOOSE, UNKNOWN, DIFFERENT = 4, 3, 2, 1, 0

_ARTICLES = ("a", "an", "the")
MIN_NOUN_COSINE = 0.6
MIN_CLAUSE_COSINE = 0.6
MIN_LEAD = 0.04


class NoEvent(Exception):
    """A clause means none of the events, or several. The message says which."""


@dataclass(frozen=True)
class Event:
    description: str
    words: tuple[str, ...]
    phrase: Phrase


@dataclass(frozen=True)
class Fit:
    """How a clause lines up with an event that it does not contradict."""

    event: Event
    verb: int
    unknown: tuple[tuple[str, str], ...]  # pairs of names, the clause's and the event's, that may be of one thing
    unsaid: int  # the event's words that the clause leaves out
    asides: int  # the clause's words that the event leaves out

    @property
    def rank(self) -> tuple[int, int, int]:
        return -self.asides, self.verb, -self.unsaid


class EventIndex:
    """A set of descriptions, analysed once."""

    def __init__(self, descriptions: Sequence[str]) -> None:
        self.events = []
        self._by_words: dict[tuple[str, ...], list[Event]] = {}
        self._by_stem: dict[str, set[int]] = {}
        for number, description in enumerate(dict.fromkeys(descriptions)):
            words = tuple(word for word in tokens(description) if word[0].isalnum() or word in "&+<>=")
            event = Event(description, words, analyse(words))
            self.events.append(event)
            self._by_words.setdefault(_key(words), []).append(event)
            for word in event.phrase.stems:
                self._by_stem.setdefault(word, set()).add(number)
        self._verbs = {event.phrase.verb[0] for event in self.events if event.phrase.verb}
        self._nouns = {noun for event in self.events for thing in event.phrase.things for noun in thing.nouns}
        self._text = "".join(f"^ {' '.join(key)} $" for key in self._by_words)
        self._stems = {word for key in self._by_words for word in key}

    def is_verb(self, word: str) -> bool:
        return stem(word) in self._verbs or stem(word) in vocabulary.VERB_STEMS

    def is_noun(self, word: str) -> bool:
        return vocabulary.SAME_WORD.get(stem(word), stem(word)) in self._nouns

    def quotes(self, words: Sequence[str], start: int, stop: int) -> bool:
        """Whether `words[start:stop]` are part of a description here, as "and" is of "mixed flour and water"."""
        inner = _key(words[start:stop])
        if not inner or not self._stems.issuperset(inner):
            return False
        before, after = _key(words[:start])[-1:], _key(words[stop:])[:1]
        around = [(*before, *inner, *after)] if before and after else []
        around += [("^", *inner, *after)] * bool(after) + [(*before, *inner, "$")] * bool(before) + [("^", *inner, "$")]
        return any(f" {' '.join(phrase)} " in f" {self._text} ".replace("$^", "$ ^") for phrase in around)

    def exactly(self, words: Sequence[str]) -> Event | None:
        """The event whose description is `words`, but for tense, number and articles."""
        found = self._by_words.get(_key(words), [])
        if len(found) > 1:
            found = [event for event in found if event.words[1:] == tuple(words[1:])] or found
        return _only(found)

    def by_own_words(self, words: Sequence[str], *, forbidden: bool) -> Event | None:
        """The event that `words` mean, if that can be told with no model."""
        if event := self.exactly(words):
            return event
        fits = self._fits(words, forbidden, self._sharing_a_word(words))
        return _best([fit for fit in fits if fit.verb >= LOOSE and not fit.unknown])

    def by_model(self, words: Sequence[str], model: str, *, forbidden: bool) -> Event | None:
        """The event that `words` paraphrase. The model only judges the words that are not the event's own."""
        fits = self._fits(words, forbidden, self.events)
        # A clause in which nothing is recognised rests on the model alone, so it needs a higher cosine.
        if not fits:
            return None
        clause = self._analyse(words)
        judge = _Judge(model)
        fits = [fit for fit in fits if judge.same_things(fit)]
        scored = sorted(
            ((judge.cosine(" ".join(words), _present(fit.event)), i) for i, fit in enumerate(fits)), reverse=True
        )
        accepted = [(score, fits[i]) for score, i in scored[:8] if judge.same_action(clause, words, fits[i], score)]
        if not accepted:
            return None
        top, first = accepted[0]
        rivals = [fit for score, fit in accepted if top - score < MIN_LEAD or _siblings(fit.event, first.event)]
        return _best(rivals)

    def nearest(self, words: Sequence[str]) -> list[str]:
        """The three descriptions that are most like `words`, for messages."""
        said, text = set(_key(words)), " ".join(words)
        sharing = sorted(self.events, key=lambda event: (-len(said.intersection(_key(event.words))), len(event.words)))

        def likeness(event: Event) -> tuple[int, float]:
            shared = said.intersection(_key(event.words)) - vocabulary.RELATIONS.keys()
            return len(shared), SequenceMatcher(None, text[:200], event.description).ratio()

        return [event.description for event in sorted(sharing[:40], key=likeness, reverse=True)[:3]]

    def _analyse(self, words: Sequence[str]) -> Phrase:
        first = words[0]
        is_attribute = attribute_family(vocabulary.SAME_WORD.get(stem(first), stem(first))) is not None
        takes_object = len(words) > 1 and words[1] in vocabulary.DETERMINERS
        phrase = analyse(words, self._verbs)
        leads = phrase.verb_text.split()[:1] == [first]
        names_thing = (self.is_noun(first) or is_attribute) and not (self.is_verb(first) and len(words) > 1)
        if leads and not takes_object and names_thing and stem(first) not in self._verbs:
            return noun_phrase(words)
        if leads and len(words) > 2 and stem(first) == "use" and "to" in words[2:-1]:
            return self._with_instrument(list(words))
        return phrase

    def _with_instrument(self, words: list[str]) -> Phrase:
        """Reads "use the key to open the door" as "open the door with the key"."""
        to = words.index("to", 2)
        return analyse([*words[to + 1 :], "with", *words[1:to]], self._verbs)

    def _sharing_a_word(self, words: Sequence[str]) -> list[Event]:
        clause = self._analyse(words)
        heads = [self._by_stem[word] for word in clause.stems if word in self._by_stem]
        if not heads:
            return self.events
        numbers = set.union(*heads)
        if len(numbers) > 64:  # a large set: keep the events that name nothing beyond the clause, if there are any
            said = set(clause.stems)
            numbers = {n for n in numbers if said.issuperset(self.events[n].phrase.stems)} or numbers
        return [self.events[number] for number in sorted(numbers)]

    def _fits(self, words: Sequence[str], forbidden: bool, events: Iterable[Event]) -> list[Fit]:
        clause = self._analyse(words)
        return [fit for event in events if (fit := self._fit(clause, event, forbidden))]

    def _fit(self, clause: Phrase, event: Event, forbidden: bool) -> Fit | None:
        """Lines up the clause's things with the event's. None if the two cannot mean the same."""
        verb = _verb_fit(clause, event.phrase, forbidden)
        if verb == DIFFERENT:
            return None
        theirs = list(event.phrase.things)
        ours = _gather_attributes(clause.things, theirs)
        unknown: list[tuple[str, str]] = []
        unsaid = asides = shared = 0
        left_over = []
        positions = []
        for thing in ours:
            partner = _partner(thing, theirs)
            if partner is None:
                left_over.append(thing)
                continue
            contact = forbidden and CONTACT in SURE_SENSES.get(event.phrase.verb, ())
            if not (contact or not clause.verb or _same_role(thing, partner, clause, event.phrase)):
                return None
            compared = self._compare(thing, partner)
            if compared is None:
                return None
            positions.append((event.phrase.things.index(partner), thing.relation))
            theirs.remove(partner)
            unknown += compared
            unsaid += len(set(partner.stems) - set(thing.stems))
            shared += 1
        order = [position for position, _ in positions]
        if (
            order != sorted(order)
            and positions[0][1] is None
            and event.phrase.things[order[0]].relation == AT
            and all(t.relation is None or t.relation == AT for t in clause.things)
            and _has_preposition(clause)
        ):
            return None
        for thing in left_over:
            is_object = thing is ours[0] and thing.relation not in ("with", "from") or (thing is ours[0] and not shared)
            partner = next(
                (t for t in theirs if _same_role(thing, t, clause, event.phrase) and (t.relation is None) <= is_object),
                None,
            )
            known = any(noun in self._nouns for noun in thing.nouns)
            if partner is not None and thing.relation != "with":
                if known or not thing.nouns or self._compare_attributes(thing, partner) is False:
                    return None
                theirs.remove(partner)
                unknown.append((_name(thing), _name(partner)))
                unsaid += len(partner.attributes - thing.attributes)
            elif is_object or not self._is_aside(thing, event, known):
                return None
            else:
                asides += len(thing.stems)
        if not ours and (not clause.verb or (theirs and verb < SYNONYM)):
            return None
        if ours and not shared and not unknown and event.phrase.things:
            return None
        if any(thing.relation not in (None, AT, "of", "with", "from", "by") for thing in theirs) and ours:
            return None  # "put the ball" is not "put the ball next to the key"
        return Fit(event, verb, tuple(unknown), unsaid + sum(len(thing.stems) for thing in theirs), asides)

    def _compare_attributes(self, ours: Thing, theirs: Thing) -> bool:
        return ours.attributes <= theirs.attributes

    def _compare(self, ours: Thing, theirs: Thing) -> list[tuple[str, str]] | None:
        """The names that a model must find alike for two things that share a word to be one. None if they cannot be."""
        if not self._compare_attributes(ours, theirs):
            return None
        extra = [(word, s) for word, s in zip(ours.words, ours.stems, strict=True) if s not in theirs.stems]
        missing = [
            word
            for word, s in zip(theirs.words, theirs.stems, strict=True)
            if s not in ours.stems and not attribute_family(s)
        ]
        if not extra:
            return []
        if any(s in self._by_stem for _, s in extra):
            return None
        if missing:
            return [(" ".join(word for word, _ in extra), " ".join(missing))]
        return None

    def _is_aside(self, thing: Thing, event: Event, known: bool) -> bool:
        """Whether a phrase that the event lacks, such as "with the knife", leaves the meaning as it is."""
        if any(vocabulary.is_gerund(word) and not self.is_noun(word) for word in thing.words):
            return False
        if thing.relation == "with":
            return True
        return not known and not thing.attributes and thing.relation in (AT, "from", "of")


@lru_cache(maxsize=16)
def index_events(descriptions: tuple[str, ...]) -> EventIndex:
    """The index of a set of descriptions, built once."""
    if not descriptions:
        raise InputError("there are no events to read the instruction against")
    return EventIndex(descriptions)


def _has_preposition(clause: Phrase) -> bool:
    return True


def _key(words: Iterable[str]) -> tuple[str, ...]:
    words = list(words)
    return tuple(stem(w) for i, w in enumerate(words) if w not in _ARTICLES or (w == "a" and i + 1 == len(words) > 1))


def _name(thing: Thing) -> str:
    return " ".join(word for word, s in zip(thing.words, thing.stems, strict=True) if s in thing.nouns)


def _present(event: Event) -> str:
    return " ".join(event.words)


def _only(events: Sequence[Event]) -> Event | None:
    if len(events) > 1:
        raise NoEvent(f"it fits {' and '.join(repr(event.description) for event in events[:4])} equally well")
    return events[0] if events else None


def _siblings(one: Event, other: Event) -> bool:
    """Whether two events differ only in their attributes."""
    return [t.nouns for t in one.phrase.things] == [t.nouns for t in other.phrase.things]


def _best(fits: list[Fit]) -> Event | None:
    """The closest fit. One that leaves words unsaid must stand alone, since "the key" may be either of two."""
    if not fits:
        return None
    best = max(fits, key=lambda fit: fit.rank)
    if best.unsaid:
        return _only([fit.event for fit in fits if fit.asides == best.asides and (fit.verb >= min(best.verb, SYNONYM))])
    return _only([fit.event for fit in fits if fit.rank == best.rank])


def _verb_fit(clause: Phrase, event: Phrase, forbidden: bool) -> int:
    if not clause.verb:
        return LOOSE
    if clause.particle and vocabulary.OPPOSITE_PARTICLES[clause.particle] == event.particle:
        return DIFFERENT
    senses = SURE_SENSES.get(event.verb) or LOOSE_SENSES.get(event.verb, set())
    if clause.passive != event.passive:
        hazard = forbidden and (CONTACT in senses or event.passive)
        return LOOSE if hazard and (clause.passive or CONTACT in SURE_SENSES.get(clause.verb, ())) else DIFFERENT
    if clause.verb == event.verb:
        return SAME
    if not event.verb:
        return UNKNOWN
    if senses & SURE_SENSES.get(clause.verb, set()):
        return SYNONYM if event.verb in SURE_SENSES else LOOSE
    if event.verb in SURE_SENSES and senses & LOOSE_SENSES.get(clause.verb, set()):
        return LOOSE
    if forbidden and clause.verb == (stem("touch"),):
        return LOOSE
    one, other = sorted((clause.verb[0], event.verb[0]), key=len)
    if any(other == prefix + one for prefix in ("un", "de", "dis")):
        return DIFFERENT
    return DIFFERENT if clause.verb in SURE_SENSES and event.verb in SURE_SENSES else UNKNOWN


def _gather_attributes(things: Sequence[Thing], theirs: Sequence[Thing]) -> list[Thing]:
    """Reads "the ladder on the left" as "the left ladder", and "a pickaxe of wood" as "a wood pickaxe"."""
    gathered: list[Thing] = []
    for thing in things:
        only_attributes = len(thing.attributes) == len(set(thing.stems) - {"side", "made", "make"})
        if (
            gathered
            and only_attributes
            and thing.attributes
            and any(thing.attributes <= t.attributes and _partner(gathered[-1], [t]) for t in theirs)
        ):
            last = gathered.pop()
            gathered.append(Thing(last.relation, (*thing.words[:1], *last.words), (*thing.stems[:1], *last.stems)))
        else:
            gathered.append(thing)
    return gathered


def _partner(thing: Thing, candidates: Sequence[Thing]) -> Thing | None:
    """The first of the event's things that shares a noun with `thing`."""
    for candidate in candidates:
        if set(thing.nouns) & set(candidate.nouns) or (
            set(thing.stems) <= set(candidate.stems) and (thing.nouns or not candidate.nouns)
        ):
            return candidate
    return None


def _same_role(ours: Thing, theirs: Thing, clause: Phrase, event: Phrase) -> bool:
    plain = (None, AT, "of")
    one, other = ours.relation, theirs.relation
    if one == other or (one in plain and other in plain):
        return True
    # "season with salt" is "add salt", and "leave by the exit" is "reach the exit".
    alone = len(clause.things) == len(event.things) == 1
    return alone and {one, other} <= {*plain, "with"}


class _Judge:
    """Asks a sentence model whether two names, or two actions, are the same."""

    def __init__(self, model: str) -> None:
        self.model = model

    def cosine(self, one: str, other: str) -> float:
        return float(self.cosines(one, [other])[0])

    def cosines(self, text: str, others: Sequence[str]) -> np.ndarray:
        vectors = _vectors(self.model, [text, *others])
        return vectors[1:] @ vectors[0]

    def same_things(self, fit: Fit) -> bool:
        return all(self.cosine(ours, theirs) >= MIN_NOUN_COSINE for ours, theirs in fit.unknown)

    def same_action(self, clause: Phrase, words: Sequence[str], fit: Fit, cosine: float) -> bool:
        if fit.verb >= LOOSE:
            return True
        if cosine < MIN_CLAUSE_COSINE:
            return False
        event = fit.event.phrase
        thing = " ".join(f"the {' '.join(t.words)}" for t in event.things[:1])
        senses = SURE_SENSES.get(event.verb, set())
        own = [event.verb_text, *(verb for sense in senses for verb in vocabulary.SENSES[sense][0][:6])]
        others = [
            sure[0]
            for sense, (sure, _) in enumerate(vocabulary.SENSES)
            if sense not in senses and sense not in SURE_SENSES.get(clause.verb, ())
        ]
        scores = self.cosines(f"{clause.verb_text} {thing}", [f"{verb} {thing}" for verb in (*own, *others, "avoid")])
        return bool(scores[: len(own)].max() > scores[len(own) :].max())


_CACHE: dict[tuple[str, str], np.ndarray] = {}


def _vectors(model: str, texts: Sequence[str]) -> np.ndarray:
    if new := [text for text in dict.fromkeys(texts) if (model, text) not in _CACHE]:
        _CACHE.update(zip([(model, text) for text in new], embed_sentences(model, new), strict=True))
    return np.stack([_CACHE[model, text] for text in texts])
