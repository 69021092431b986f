"""The grammar of an instruction: its clauses, their order, and which are prohibitions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise, product
from typing import Protocol

from sb3_ext.errors import InputError
from sb3_ext.language.phrases import tokens
from sb3_ext.language.vocabulary import (
    DETERMINERS,
    NUMBERS,
    PRONOUNS,
    RELATIONS,
    SAME_WORD,
    attribute_family,
    is_gerund,
    is_past,
    listed,
    stem,
)


class EventWords(Protocol):
    """What the grammar needs to know about the events' descriptions."""

    def is_verb(self, word: str) -> bool: ...
    def is_noun(self, word: str) -> bool: ...
    def quotes(self, words: Sequence[str], start: int, stop: int) -> bool: ...


class Link(Enum):
    """What joins a clause to its neighbours."""

    STOP = auto()
    COMMA = auto()
    AND = auto()
    OR = auto()
    BUT = auto()
    THEN = auto()
    FIRST = auto()
    LAST = auto()
    EARLIER = auto()
    AFTER = auto()
    BEFORE = auto()
    UNTIL = auto()
    WHILE = auto()
    PURPOSE = auto()
    NOT = auto()
    WITHOUT = auto()
    AVOID = auto()
    FORBIDDEN = auto()
    ANY_ORDER = auto()
    IN_ORDER = auto()
    FILLER = auto()


_NEGATIONS = {Link.NOT, Link.WITHOUT, Link.AVOID}
_SUBORDINATORS = {Link.AFTER, Link.BEFORE, Link.UNTIL}

# In a phrase, a/b is either word, and a trailing slash makes the word optional.
_LINKS = {
    Link.STOP: ". , ; , ! , ?",
    Link.AND: "and, &, +, plus, as well as, along with, together with",
    Link.OR: "or, nor",
    Link.BUT: "but, yet, however, though",
    Link.THEN: """
        then, next, afterwards/afterward, later on/, subsequently, thereafter, followed by, after/following that/this/which
        only then/afterwards, only after that/this, from there, secondly/thirdly/fourthly, second/third/fourth/fifth
        once/when/after that/this/it is/ done/finished/complete/over, once/when/after you are done/finished/there/through
        once/when done/finished/there/inside, once/when/after you have done that/so/this/it, with that done, that done
        having done that/so/this, after doing that/so/this, once/when/after you have/get/do it/them/that/both/there
        once/when/after you have got it/them/that/both, eventually, at which point, whereupon
        your/the second/third/fourth/next task/job/step/goal/ is to/
    """,
    Link.FIRST: """
        first/firstly, first of all, first off, first things first, start/begin by/with, start off/out by, initially
        to start/begin with/, before anything/everything else/, before doing anything else/, before you do anything else/
        your/the first task/job/step/goal is to/, the first thing to do is to/
    """,
    Link.LAST: """
        finally/lastly/last, last of all, at last, at/in the very/ end, finish/end/conclude off/up/ by, finish off/up/ with
        to finish off/up/, wrap up by, last but not least, your/the last/final task/job/step/goal is to/
    """,
    Link.EARLIER: """
        before that/this/which/then, beforehand, prior to that/this, before doing that/so/this/it
        before you do that/so/this/it/
    """,
    Link.AFTER: """
        only/right/just/immediately/ after/once/when, as soon as, having, upon, following, not before/until
    """,
    Link.BEFORE: "right/just/ before, prior to, ahead of",
    Link.UNTIL: "until/till",
    Link.WHILE: "while/whilst, as you, all the while, meanwhile, in the meantime, at the same time, simultaneously",
    Link.PURPOSE: "in order to, so as to, so that/ you can/may",
    Link.NOT: """
        do/must/should/may/shall/ not ever/to/, never ever/to/, not allowed/permitted/supposed to, refrain from, neither
        under no circumstances, at no point/time, on no account, no, it is forbidden to, are forbidden to/from
        keep/stop yourself/ from, resist the urge/temptation to, resist
    """,
    Link.WITHOUT: "without ever/, instead of, rather than",
    Link.AVOID: """
        avoid/avoiding/avoids/dodge/dodging/evade/evading/shun/sidestep, beware of/, watch/look/watching/looking out for
        keep/keeping/stay/staying/steer/steering well/far/ away/clear from/of, keep/keeping/stay/staying off of/
        keep/keeping/stay/staying out of, keep/keeping your distance from, be/being careful/wary/mindful of
        keep/keeping your hands off, go nowhere near
    """,
    Link.FORBIDDEN: """
        is/are strictly/ forbidden/prohibited/banned, is/are strictly/ off limits, is/are not allowed/permitted
        is/are out of bounds, must/should be avoided, is/are to be avoided
    """,
    Link.ANY_ORDER: """
        in any/either/whichever/whatever order, in any/either/whichever/whatever order you like/want/prefer/wish/choose
        in no particular order, the/ order does not matter, the/ order is irrelevant/unimportant, the/ order is up to you
        any order is/ fine/, the/ order is not important
    """,
    Link.IN_ORDER: "in that/this/the exact/following/ order, in order, in sequence, in turn, one after the/ other/another",
    Link.FILLER: """
        please/kindly/just/simply/now/also/too/ok/okay/alright/hey/hi/thanks/always/ever/already/successfully/somehow
        carefully/quickly/slowly/quietly/safely/gently/immediately/directly/accidentally/properly/straight/exactly/so
        thank you, for me, all right, right away/now, at once, at least, at all costs/cost/times/, at any point/time/cost
        as fast/quickly/soon as possible, as fast/quickly/soon as you can, if you can/could/would/please, whatever you do
        can/could/would/will you/u, would you mind, i/we would/ want/need/like you to, let us, let me see you
        must/should, need/needs/have/has/ought/going/want to, have got to, go ahead and, try/trying and/to, attempt to
        do not forget to, never forget to, do not fail to, remember/remembering to/that/, manage/managed to
        make/making/be/being sure/certain to/that/, be/being careful to/that/, take/taking care to/that, ensure/ensuring that/
        your/the only/main/ job/task/goal/mission/objective/aim/plan is to, all you need/have to do is, it is time to
        time to, along the way, on the/your way, in the process, throughout, the whole time, as well, in total, you can
        do the following, do these steps/things/, follow these steps, complete these/the following/ steps/tasks
        here is the plan, good luck, under any circumstances, no matter what, one by one, one at a time, by any means
    """,
}
_UNSUPPORTED = {
    "a plan has no conditions": "if, unless, otherwise, else, in case, whenever, provided, as long as, depending, whether",
    "a plan has no alternatives": "either, optionally, maybe, perhaps, instead",
    "a plan needs a number of times": """
        all, every, each, everything, several, many, few, lots of, a lot of, plenty of, repeat, repeatedly, forever
        at most, up to 2/3/4/5/two/three/four/five, more/less/fewer than, remaining, rest of, half, enough
    """,
    "a plan has no clock": "seconds/minutes, timesteps",
    "a plan has no exceptions": "except, apart from, other than, only, nothing, anything, none, skip, ignore, forget",
    "events do not say where a thing lies from the agent": "on/to your left/right, infront/behind you",
}


def _spellings(table: str) -> Iterator[tuple[str, ...]]:
    for phrase in listed(table):
        for words in product(*(word.split("/") for word in phrase.split())):
            yield tuple(word for word in words if word)


_PHRASES: dict[tuple[str, ...], Link | str] = {(mark,): Link.COMMA for mark in ",:()"}
for _meaning, _table in (*_UNSUPPORTED.items(), *_LINKS.items()):
    _PHRASES |= dict.fromkeys(_spellings(_table), _meaning)
_PREFIXES = {phrase[:n] for phrase in _PHRASES for n in range(1, len(phrase) + 1)}

_HEADING = re.compile(
    r"^ *(to[ -]?do( list)?|steps|tasks?|instructions|plan|mission|goals?|objectives?|note|rules?) *:", re.M
)
_BULLET = re.compile(r"^[ \t]*(?:[-*+\u2022\u2013\u25e6\u25aa]+|\(?[a-h]\)|[a-h]\.(?= ))(?: *\[ ?\])?", re.M)
_ITEM_NUMBER = re.compile(r"(?<![^\s,;:])(?:step (\d{1,2})\b[.:),]?|\(?(\d{1,2})(?:\)|[.:](?!\d)))")


@dataclass(eq=False)
class Clause:
    """The words between two links."""

    words: list[str]
    links: list[Link] = field(default_factory=list)
    negation: Link | None = None
    refers_back: bool = False
    presupposed: bool = False  # "once you have the key" may repeat an earlier step
    anticipated: bool = False  # so may "before you open the door", which then cannot be placed
    readings: list[list[str]] = field(default_factory=list)  # with pronouns and shared words filled in, best first

    @property
    def text(self) -> str:
        return " ".join(self.words)

    def has(self, *links: Link) -> bool:
        return any(link in self.links for link in links)


Stages = list[list[Clause]]


def refusal(what: str, reason: str) -> InputError:
    """The error for a part of an instruction that is not read."""
    return InputError(f"cannot read {what!r:.200}: {reason}")


def parse(text: str, events: EventWords) -> tuple[Stages, list[Clause]]:
    """The clauses that are goals, in stages, and those that are prohibitions."""
    clauses = _split(tokens(_without_list_marks(text)), events)
    ending = clauses.pop()
    if dangling := set(ending.links) & {*_NEGATIONS, *_SUBORDINATORS, Link.OR, Link.THEN, Link.EARLIER}:
        raise refusal(text.strip(), f"no clause follows its {min(link.name.lower() for link in dangling)!r}")
    if not clauses:
        raise refusal(text.strip(), "it names no event")
    _fill_in(clauses, events)
    _mark_prohibitions(clauses, events)
    _place_order_remarks(clauses, ending)
    return _order(clauses, events), [clause for clause in clauses if clause.negation]


# Words into clauses


def _without_list_marks(text: str) -> str:
    """Turns each item of a list into a sentence."""
    text = _HEADING.sub("", _BULLET.sub(" ; ", "\n".join(text.casefold().splitlines())))
    pieces, end, expected = [], 0, 1
    for mark in _ITEM_NUMBER.finditer(text):
        number, before, after = int(mark[1] or mark[2]), text[: mark.start()].rstrip(" \t"), text[mark.end() :]
        opens = not before or before[-1] in "\n.,;:"
        if opens and number not in (expected, 1):
            raise refusal(text.strip(), f"item {number} stands where item {expected} should")
        continues = number == expected > 1 and "\n" not in text[end : mark.start()] and re.match(r" *[^\W\d]", after)
        if opens or continues:
            pieces.append(re.sub(r"\band *$", "", text[end : mark.start()]))
            end, expected = mark.end(), number + 1
    return " ; ".join([*pieces, text[end:]])


def _split(words: list[str], events: EventWords) -> list[Clause]:
    """The clauses of `words`. The last is empty, and holds the links that end the text."""
    words = _join_lines(words)
    clauses, i = [Clause([])], 0
    while i < len(words):
        clause = clauses[-1]
        stop, link = _link_at(words, i, clause.words, events)
        if isinstance(link, str):
            raise refusal(_around(words, i), f"{link} ({' '.join(words[i:stop])!r})")
        ends_clause = bool(clause.words) and _is_boundary(words, stop)
        if link is None:
            clause.words += words[i:stop]
        elif link is Link.FORBIDDEN:
            if not clause.words:
                raise refusal(_around(words, i), "it does not say what is forbidden")
            _forbid_subjects(clauses, events)
        elif link in (Link.FIRST, Link.LAST, Link.EARLIER, Link.THEN) and ends_clause and _is_adverb(words[i:stop]):
            clause.links.append(link)
        elif link is not Link.FILLER:
            if _is_subject(clause.words):
                clause.words.clear()
            if clause.words:
                clauses.append(Clause([]))
            clauses[-1].links.append(link)
            if words[i:stop] == ["as", "you"] and _is_boundary(words, stop + 1) and words[stop : stop + 1] == ["go"]:
                stop += 1
        i = stop
    if _is_subject(clauses[-1].words):
        clauses[-1].words.clear()
    elif clauses[-1].words:
        clauses.append(Clause([]))
    for clause in clauses[:-1]:
        _drop_subject(clause, events)
    return clauses


def _join_lines(words: list[str]) -> list[str]:
    """A line's end stops a sentence, unless the line breaks off in the middle of one."""
    joined: list[str] = []
    for word, following in pairwise([*words, "."]):
        last = joined[-1] if joined else ""
        if word != "\n":
            joined.append(word)
        elif not (last in ("the", "an", "to", "and", "or", ",", "not", "never") or following in ("the", "and", "or")):
            joined.append(".")
    return joined


def _around(words: list[str], i: int) -> str:
    start = max((j + 1 for j in range(i) if not words[j][0].isalnum()), default=0)
    stop = next((j for j in range(i + 1, len(words)) if not words[j][0].isalnum()), len(words))
    return " ".join(words[start:stop])


def _is_boundary(words: list[str], i: int) -> bool:
    return i >= len(words) or not words[i][0].isalnum() or words[i] in ("and", "but", "then", "before", "after")


def _is_adverb(phrase: list[str]) -> bool:
    """Whether a link may follow its own clause, as in "open the door next"."""
    return phrase[0] not in ("then", "followed", "only")


def _is_subject(words: list[str]) -> bool:
    return bool(words) and set(words) <= {"you", "the", "agent", "robot", "player", "are", "will", "to", "do"}


def _link_at(words: list[str], i: int, clause: list[str], events: EventWords) -> tuple[int, Link | str | None]:
    """Where the longest link or unsupported phrase at `i` stops, and its meaning. An ordinary word has none."""
    stop = i
    while stop < len(words) and tuple(words[i : stop + 1]) in _PREFIXES:
        stop += 1
    for end in range(stop, i, -1):
        link = _PHRASES.get(tuple(words[i:end]))
        if link and (not words[i][0].isalnum() or not events.quotes(words, i, end)):
            if _acts_as_link(words, i, end, link, clause, events):
                return end, link
    if words[i] == "to" and _starts_with_verb(words[i + 1 : i + 3], events) and not events.quotes(words, i, i + 1):
        uses = [word for word in clause if word != "you"][:1] in (["use"], ["using"])
        if not uses and not (clause and stem(clause[-1]) in ("go", "proceed", "head", "return", "on", "get")):
            return i + 1, Link.PURPOSE
    return i + 1, None


def _acts_as_link(words: list[str], i: int, stop: int, link: Link | str, clause: list[str], events: EventWords) -> bool:
    """Tells "first, go" from "the first door", "once you ring" from "ring once", and the like."""
    phrase, following = " ".join(words[i:stop]), words[stop] if stop < len(words) else "."
    if clause and clause[-1] in DETERMINERS - {"a", "that", "this"} and not isinstance(link, str):
        return False
    if phrase in ("second", "third", "fourth", "fifth"):
        return not clause
    if phrase == "once":
        return not (clause and (_is_boundary(words, stop) or following in ("more", "again", "without", "while")))
    if phrase == "all":
        return not (following.isdigit() or following in NUMBERS)
    if phrase == "only":
        return not (following.isdigit() or following in NUMBERS or following == "once")
    if phrase in ("upon", "following", "having"):
        return not clause or is_gerund(following) or is_past(following)
    if phrase in ("at the end", "in the end"):
        return following != "of"
    if phrase == "so":
        return not clause or _is_subject(clause)
    if phrase == "straight":
        return bool(clause) and following in RELATIONS
    if phrase in ("on the way", "on your way"):
        return following not in RELATIONS or _is_boundary(words, stop + 1)
    if link in (Link.THEN, Link.EARLIER) and stop - i > 1 and words[i] in ("once", "when", "after", "before"):
        # "once you are done" is a link; "once you are done mining" and "after this door opens" begin clauses.
        return (
            _is_boundary(words, stop)
            or following == "you"
            or (
                events.is_verb(following)
                and stem(following) == stem(following.removesuffix("ing"))
                and not is_gerund(following)
            )
        )
    return True


def _starts_with_verb(words: list[str], events: EventWords) -> bool:
    """Whether a verb begins `words`, where its place in the sentence does not tell."""
    if not words or not events.is_verb(words[0]) or is_past(words[0]):
        return False
    takes_object = len(words) > 1 and (words[1] in DETERMINERS or words[1] in PRONOUNS)
    return takes_object or (not events.is_noun(words[0]) and len(words) > 1 and words[1][0].isalnum())


def _forbid_subjects(clauses: list[Clause], events: EventWords) -> None:
    """Reads "the lava and the spikes are forbidden" as "avoid the lava and the spikes"."""
    i = len(clauses) - 1
    while i and set(clauses[i].links) <= {Link.AND, Link.COMMA} and not _has_verb(clauses[i - 1].words, events):
        i -= 1
    clauses[i].links.append(Link.AVOID)


def _drop_subject(clause: Clause, events: EventWords) -> None:
    """Leaves "get the key" of "you have finished getting the key", and reads "leave it alone" and "mind the gap"."""
    words = clause.words
    for subject in (["you"], ["i"], ["we"], ["the", "agent"], ["the", "robot"], ["the", "player"], ["joe"][:0]):
        if subject and words[: len(subject)] == subject and len(words) > len(subject):
            del words[: len(subject)]
    while len(words) > 1 and (
        words[0] in ("will", "are", "to")
        or (
            words[0] in ("have", "has", "had")
            and (is_past(words[1]) or events.is_verb(words[1]))
            and not events.is_noun(words[1])
        )
        or (stem(words[0]) in ("finish", "do") and is_gerund(words[1]))
        or (words[0] == "go" and _starts_with_verb(words[1:3], events))
    ):
        del words[0]
    for lead in (["proceed", "to"], ["go", "on", "to"], ["go", "to"], ["move", "on", "to"]):
        if (
            words[: len(lead)] == lead
            and _starts_with_verb(words[len(lead) :], events)
            and not events.is_noun(words[len(lead)])
        ):
            del words[: len(lead)]
    if len(words) > 2 and stem(words[0]) == stem("leave") and words[-1] in ("alone", "untouched", "be"):
        clause.words = words[1:-1]
        clause.links.append(Link.AVOID)
    elif len(words) > 2 and words[0] in ("mind", "minding") and words[1] in DETERMINERS:
        clause.words = words[1:]
        clause.links.append(Link.AVOID)


# Words that a clause leaves to its neighbours


def _has_verb(words: list[str], events: EventWords) -> bool:
    first = words[0]
    if (
        first in DETERMINERS
        or first in RELATIONS
        or first in NUMBERS
        or first.isdigit()
        or first in PRONOUNS
        or first == "both"
    ):
        return any(word in ("is", "are", "was", "were", "has", "have", "be") for word in words) or is_past(words[-1])
    if len(words) > 1 and (words[1] in DETERMINERS or words[1] in PRONOUNS):
        return True
    if events.is_noun(first) or _is_attribute(first):
        return events.is_verb(first) and len(words) > 1 and not _is_attribute(first)
    return True


def _is_attribute(word: str) -> bool:
    return attribute_family(SAME_WORD.get(stem(word), stem(word))) is not None


def _noun_phrases(words: list[str], events: EventWords) -> list[list[str]]:
    """What a later "it" may stand for: the direct object, then the objects of prepositions."""
    phrases: list[list[str]] = [[]]
    for word in words[_has_verb(words, events) :]:
        if word in RELATIONS or word in ("is", "are", "has", "have", "been") or (word == "the" and phrases[-1]):
            phrases.append([])
        else:
            phrases[-1].append(word)
    return [phrase for phrase in phrases if any(map(events.is_noun, phrase)) or len(phrase) > 1]


def _verb_of(words: list[str]) -> list[str]:
    """The "pick up" of "pick up the key", and the "make your way to" of "make your way to the door"."""
    end = next((i + 1 for i in range(1, len(words)) if words[i] == "way" or words[i - 1 : i + 1] == ["it", "to"]), 1)
    while end < len(words) and (words[end] in RELATIONS or words[end] in ("away", "hold", "rid", "back")):
        end += 1
    return words[:end]


def _fill_in(clauses: list[Clause], events: EventWords) -> None:
    """Sets each clause's readings."""
    for clause, following in reversed(list(pairwise(clauses))):
        joined = bool(following.links) and set(following.links) <= {Link.AND, Link.COMMA, Link.OR, Link.THEN}
        last = clause.words[-1]
        if joined and _is_attribute(last) and not _has_verb(following.words, events):
            # "the red and blue keys"
            heads = [word for word in following.words[1:] if not _is_attribute(word) and word not in DETERMINERS]
            if heads and attribute_family(stem(last)) != "label" and not any(map(events.is_noun, clause.words[1:-1])):
                if attribute_family(stem(last)) != "material" or clause.words[-2:-1] == ["the"]:
                    clause.words += [heads[0].removesuffix("s"), *heads[1:]]
                    following.words = [word.removesuffix("s") if word == heads[0] else word for word in following.words]
    for i, clause in enumerate(clauses):
        clause.readings = _with_shared_words(clauses, i, events)
        if any(word in PRONOUNS for word in clause.words):
            _resolve_pronoun(clauses, i, events)


def _with_shared_words(clauses: list[Clause], i: int, events: EventWords) -> list[list[str]]:
    clause, words = clauses[i], clauses[i].words
    earlier = clauses[i - 1].readings[0] if i else []
    things = _noun_phrases(earlier, events) if earlier else []
    if things and words[-1] in ("one", "ones") and len(words) > 1 and not events.is_noun(words[-2]):
        words = [*words[:-1], things[0][-1].removesuffix("s")]  # "the blue one"
    elif things and len(words) > 1 and words[-1] == "another":
        words = [*words, things[0][-1]]
    if not _has_verb(words, events):
        if (
            things
            and all(_is_attribute(word) or word in DETERMINERS for word in words)
            and not events.is_noun(words[-1])
        ):
            words = [*words, things[0][-1]]  # "the red key, then the blue"
        if things and len(words) == 1 and attribute_family(stem(words[0])) == "label":
            words = [*things[0][:-1], *words]  # "shelf A and B"
        if (
            not earlier
            or not _has_verb(earlier, events)
            or clause.has(Link.AVOID)
            or (clause.has(Link.WITHOUT, Link.NOT) and words[0] not in DETERMINERS)
        ):
            return [words]
        if len(things) > 1 and not any(word in RELATIONS for word in words) and not clause.has(Link.THEN):
            raise refusal(f"{' '.join(earlier)} and {clause.text}", "give each thing a verb of its own")
        verb = earlier[:1] if words[0] in RELATIONS else _verb_of(earlier)
        particle = earlier[-1:] if earlier[-1] in ("up", "down", "on", "off") and len(verb) < len(earlier) else []
        return [[*verb, *particle, *words]]
    following = clauses[i + 1] if i + 1 < len(clauses) else None
    if following and words == _verb_of(words) and following.has(Link.AND, Link.OR, Link.COMMA):
        shared = next(
            (found for later in clauses[i + 1 : i + 3] if (found := _noun_phrases(later.words, events))), None
        )
        if shared and len(words) <= 2:  # "open and close the door"
            following.links.append(Link.PURPOSE) if False else None
            return [words, [*words, *shared[0]]]
    return [words]


def _resolve_pronoun(clauses: list[Clause], i: int, events: EventWords) -> None:
    clause = clauses[i]
    words = clause.readings[0]
    at = next(j for j, word in enumerate(words) if word in PRONOUNS)
    if stem(words[at - 1]) == "make" and words[at + 1 : at + 2] and words[at + 1] in RELATIONS:
        return  # "make it to the exit"
    if any(map(events.is_noun, words[:at])) and words[at - 1] not in RELATIONS:
        return
    fronted = clause.has(*_SUBORDINATORS) and (i == 0 or clause.has(Link.STOP))
    sources = [*clauses[:i][::-1], *(clauses[i + 1 : i + 2] if fronted else [])]
    things = [thing for source in sources for thing in _noun_phrases((source.readings or [source.words])[0], events)]
    things = [thing for thing in things if not PRONOUNS.intersection(thing)]
    if not things:
        raise refusal(clause.text, f"nothing tells what {words[at]!r} is")
    if words[at] == "them" and not things[0][-1].endswith("s"):
        raise refusal(clause.text, "name each thing in place of 'them'")
    clause.refers_back = True
    clause.readings = [[*words[:at], *thing, *words[at + 1 :]] for thing in things[:4]]


# Prohibitions


def _form(clause: Clause) -> str:
    return "gerund" if is_gerund(clause.words[0]) else "past" if is_past(clause.words[0]) else "plain"


def _mark_prohibitions(clauses: list[Clause], events: EventWords) -> None:
    for i, clause in enumerate(clauses):
        negations = [link for link in clause.links if link in _NEGATIONS]
        earlier = clauses[i - 1].negation if i else None
        if len(negations) > 1 and not (len(set(negations)) == 1 and Link.STOP in clause.links):
            raise refusal(clause.text, "it is negated twice")
        if negations:
            clause.negation = negations[0]
            after = clause.links[clause.links.index(negations[0]) :]
            if Link.STOP in after and _has_verb(clause.words, events) and _form(clause) != "gerund":
                raise refusal(clause.text, "put a prohibition's 'never' in its own sentence or item")
            if earlier and negations[0] is Link.WITHOUT and not clause.has(Link.AND, Link.OR, Link.COMMA, Link.STOP):
                raise refusal(
                    f"{clauses[i - 1].text} without {clause.text}", "a prohibition holds for the whole episode"
                )
        elif earlier and not clause.has(*_SUBORDINATORS, Link.WHILE, Link.BUT, Link.PURPOSE):
            series = next((later for later in clauses[i:] if later.links != [Link.COMMA]), clause)
            in_series = series.has(Link.OR) and not series.has(*_NEGATIONS)
            same_form = _form(clause) == "gerund" and not clause.has(Link.THEN, Link.FIRST, Link.LAST)
            if in_series or same_form or not _has_verb(clause.words, events):
                clause.negation = earlier
        if clause.has(Link.OR) and not (clause.negation and earlier):
            raise refusal(f"{clauses[i - 1].text if i else ''} or {clause.text}".strip(), "a plan has no alternatives")


# Order


def _runs(clauses: list[Clause], *links: Link) -> list[list[Clause]]:
    """`clauses`, cut before each that has one of `links`."""
    runs: list[list[Clause]] = []
    for clause in clauses:
        if not runs or clause.has(*links):
            runs.append([])
        runs[-1].append(clause)
    return runs


def _whole(clauses: list[Clause]) -> str:
    return ", ".join(clause.text for clause in clauses)


def _place_order_remarks(clauses: list[Clause], ending: Clause) -> None:
    """Applies "in any order" and "in that order" to the steps that they speak of, by changing their links."""
    breaks = (Link.THEN, Link.LAST, Link.EARLIER, *_SUBORDINATORS)
    everything = [*clauses, ending]
    for i, clause in enumerate(everything):
        for remark in {Link.ANY_ORDER, Link.IN_ORDER}.intersection(clause.links):
            lead = clause.links[: clause.links.index(remark)]
            looks_ahead = i == 0 or (
                clause is not ending
                and bool({Link.STOP, Link.THEN}.intersection(lead))
                and not clause.has(*breaks[1:])
                and Link.THEN not in clause.links[len(lead) :]
            )
            scope = _runs(clauses[i:], *breaks)[0] if looks_ahead else _runs(clauses[:i], *breaks)[-1]
            sentence = _runs(scope, Link.STOP)[0 if looks_ahead else -1]
            steps = [step for step in (sentence if len(sentence) > 1 else scope) if not step.negation]
            if len(steps) < 2 and remark is Link.ANY_ORDER and len(clauses) > 1:
                raise refusal(_whole(clauses), "it is unclear which steps may come in any order")
            for step in steps[1:]:
                kept = [link for link in step.links if link not in (Link.STOP, Link.COMMA, Link.AND)]
                step.links = [Link.AND if remark is Link.ANY_ORDER else Link.THEN, *kept]


def _order(clauses: list[Clause], events: EventWords) -> Stages:
    stages: Stages = []
    closing: Stages = []
    latest = 0  # where the stages of the latest step begin
    for sentence in _runs(clauses, Link.STOP):
        steps = _steps(sentence, events)
        for number, step in enumerate(steps):
            head = step[0]
            goes_on = number + 1 < len(steps) and steps[number + 1][0].has(Link.THEN, Link.LAST)
            new = _subordinate(step, in_series=goes_on and not head.has(Link.THEN), events=events)
            if not new:
                if head.has(Link.THEN, Link.LAST, Link.EARLIER, Link.FIRST) and (stages or goes_on):
                    raise refusal(
                        _whole(step), "a prohibition holds for the whole episode, so it has no place in the order"
                    )
                continue
            earlier = head.has(Link.EARLIER) or (head.has(Link.FIRST) and not head.has(*_SUBORDINATORS))
            if earlier and stages:
                if head.has(Link.FIRST) and len(stages) > 1 and not head.has(Link.EARLIER):
                    raise refusal(_whole(step), "it is unclear which steps it comes before")
                stages[latest:latest] = new
                inserting = latest + len(new)
                for later in steps[number + 1 :]:
                    if later[0].has(Link.THEN) and later[0].has(Link.COMMA) and any(not c.negation for c in later):
                        raise refusal(
                            _whole(later), f"it is unclear whether it comes before {stages[inserting][0].text!r}"
                        )
                    if later[0].has(Link.THEN):
                        more = _subordinate(later, in_series=False, events=events)
                        stages[inserting:inserting] = more
                        inserting += len(more)
                        later[:] = [Clause([], negation=Link.NOT)]
            elif head.has(Link.LAST) and not closing and not stages:
                closing = new
            else:
                latest = len(stages)
                stages += new
    return stages + closing


def _steps(sentence: list[Clause], events: EventWords) -> list[list[Clause]]:
    """A sentence, cut at each "then" and wherever else a main clause starts afresh."""
    steps: list[list[Clause]] = []
    for i, clause in enumerate(sentence):
        step = steps[-1] if steps else []
        subordinate = next((c for c in reversed(step) if c.has(*_SUBORDINATORS)), None)
        fronted = bool(step) and step[0].has(*_SUBORDINATORS, Link.PURPOSE)
        awaits_main = fronted and not any(_is_main(step, j, events) for j in range(1, len(step)))
        ordering = clause.has(Link.THEN, Link.LAST, Link.EARLIER, Link.FIRST)
        if not step:
            starts = True
        elif awaits_main:
            starts = False
        elif clause.has(*_SUBORDINATORS):
            rest = _runs(sentence[i:], Link.THEN)[0]
            has_main = any(_is_main(rest, j, events) and not rest[j].negation for j in range(1, len(rest)))
            starts = clause.has(Link.THEN, Link.LAST) or (has_main and clause.has(Link.AND, Link.BUT, Link.COMMA))
            if starts and clause.has(Link.BUT):
                raise refusal(_whole(sentence), "the order of its clauses is unclear")
        elif subordinate and not fronted and not clause.negation:
            verbless = not _has_verb(clause.words, events)
            inside = (_form(clause) == _form(subordinate) != "plain") or (verbless and not ordering)
            joined = clause.links == [Link.AND] and (
                _form(clause) == _form(subordinate)
                or is_past(subordinate.words[0])
                and not clause.words[0].endswith("e")
                and _form(clause) != "plain"
            )
            starts = not (inside or joined or clause.has(Link.PURPOSE))
        else:
            starts = ordering
        if starts and step and fronted and clause.has(Link.THEN) and step[0].has(Link.BEFORE):
            if any(c.has(Link.FIRST) for c in step[1:]) or not clause.has(Link.COMMA):
                starts = False
            else:
                raise refusal(_whole(sentence), f"it is unclear whether {clause.text!r} comes before {step[0].text!r}")
        if starts:
            steps.append([])
        steps[-1].append(clause)
    return steps


def _is_main(step: list[Clause], i: int, events: EventWords) -> bool:
    """Whether clause `i` is the main one that follows a fronted "after ..." or "before ..."."""
    clause = step[i]
    if clause.has(Link.AND, Link.OR, Link.BUT, Link.WITHOUT, Link.WHILE, Link.PURPOSE, *_SUBORDINATORS):
        return False
    return (_has_verb(clause.words, events) and _form(clause) == "plain") or clause.has(*_NEGATIONS)


def _subordinate(step: list[Clause], *, in_series: bool, events: EventWords) -> Stages:
    """The stages of one main part and the "after", "before" and "until" parts around it."""
    fronted = step[0].has(*_SUBORDINATORS, Link.PURPOSE)
    start = 0
    if fronted:
        start = next((i for i in range(1, len(step)) if _is_main(step, i, events)), 0)
        if not start:
            if step[0].has(Link.PURPOSE):
                return _coordinate(step, in_series=in_series)
            raise refusal(_whole(step), "it lacks a main clause, or the comma before it")
    main, *parts = _runs(step[start:], *_SUBORDINATORS)
    parts += _runs(step[:start], *_SUBORDINATORS)
    if parts and main[-1].negation and not (main[-1].has(Link.WITHOUT, Link.WHILE) and not main[0].negation):
        if fronted and not main[0].negation and len(parts) == 1:
            pass
        else:
            _postpone(main, parts)
    if parts and main[0].negation:
        raise refusal(_whole(step), "a prohibition holds for the whole episode")
    stages = _coordinate(main, in_series=in_series and not parts)
    for part in parts:
        head, new = part[0], _coordinate(part, in_series=False)
        if head.negation or head.has(Link.UNTIL):
            raise refusal(_whole(step), "a plan cannot hold 'until', or a step that must not have happened yet")
        if (
            len({p[0].has(Link.AFTER) for p in parts}) > 1
            and part is not parts[0]
            and not head.has(Link.BUT, Link.AND)
            and not fronted
        ):
            raise refusal(_whole(step), "the order of its clauses is unclear")
        if head.has(Link.AND) and part is not parts[0] and head.has(Link.AFTER) == parts[0][0].has(Link.AFTER):
            stages[0 if head.has(Link.AFTER) else -1] += [clause for stage in new for clause in stage]
            continue
        for clause in part:
            clause.presupposed, clause.anticipated = head.has(Link.AFTER), not head.has(Link.AFTER)
        stages = new + stages if head.has(Link.AFTER) else stages + new
    return stages


def _postpone(main: list[Clause], parts: list[list[Clause]]) -> None:
    """Reads "do not X until Y" as "X after Y"."""
    head = parts[0][0]
    if len(parts) > 1 or len(main) > 1 or main[0].negation is not Link.NOT or not head.has(Link.UNTIL, Link.BEFORE):
        raise refusal(_whole([*main, *parts[0]]), "a prohibition holds for the whole episode")
    main[0].negation = None
    head.links = [Link.AFTER if link in _SUBORDINATORS else link for link in head.links]


def _coordinate(clauses: list[Clause], *, in_series: bool) -> Stages:
    """The stages of clauses that commas and "and" join. `in_series` says that a "then" follows them."""
    goals = [clause for clause in clauses if not clause.negation]
    if len(goals) > 1 and any(clause.has(Link.WHILE) for clause in goals):
        raise refusal(_whole(clauses), "a plan cannot ask for two things at the same time")
    by_commas = in_series and not any(clause.has(Link.AND) and not clause.has(Link.COMMA) for clause in goals[1:])
    by_commas &= not (len(goals) > 1 and goals[-1].has(Link.AND))
    stages: Stages = []
    for clause in goals:
        follows = clause.refers_back or clause.has(Link.PURPOSE, Link.THEN) or (by_commas and clause.has(Link.COMMA))
        after_first = (
            len(stages) == 1 and goals[0].has(Link.FIRST) and clause.has(Link.COMMA) and not goals[-1].has(Link.AND)
        )
        if not stages or follows or after_first:
            stages.append([])
        stages[-1].append(clause)
    return stages
