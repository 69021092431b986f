"""An instruction cut into clauses at the words that link them, with its prohibitions marked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise, product

from sb3_ext.errors import InputError
from sb3_ext.language.matching import EventIndex
from sb3_ext.language.phrases import tokens
from sb3_ext.language.vocabulary import (
    DETERMINERS,
    NUMBERS,
    PRONOUNS,
    RELATIONS,
    base_form,
    is_attribute,
    is_gerund,
    is_past,
    is_plural,
    listed,
    means,
    stem,
    word_set,
)


class Link(Enum):
    """What joins a clause to its neighbours."""

    STOP = auto()
    COMMA = auto()
    AND = auto()
    ALSO = auto()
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
    EN_ROUTE = auto()
    PURPOSE = auto()
    NOT = auto()
    WITHOUT = auto()
    AVOID = auto()
    FORBIDDEN = auto()
    ANY_ORDER = auto()
    IN_ORDER = auto()
    MUST = auto()
    FILLER = auto()


NEGATIONS = (Link.NOT, Link.WITHOUT, Link.AVOID)
SUBORDINATORS = (Link.AFTER, Link.BEFORE, Link.UNTIL)
SEQUENCERS = (Link.THEN, Link.FIRST, Link.LAST, Link.EARLIER)

# In a phrase, a/b is either word, and a trailing slash makes the word optional.
_LINKS = {
    Link.STOP: ". , ; , ! , ?",
    Link.AND: "and, &, +, plus, as well as, along with, together with",
    Link.ALSO: "also, additionally, in addition",
    Link.OR: "or, nor, /",
    Link.BUT: "but, yet, however, though",
    Link.THEN: """
        only/ then/afterwards/afterward, next, next up, later on/, subsequently, thereafter, followed by, from there
        only/right/ after/following that/this/which, second/third/fourth/fifth/secondly/thirdly/fourthly, eventually
        once/when/after that/this/it is/ done/finished/complete/over, once/when done/finished/there/inside, whereupon
        once/when/after you are done/finished/there/through/inside, once/when/after you have done that/so/this/it
        with/ that done, having done that/so/this, after doing that/so/this, at which point, follow that/it up/ with/by
        once/when/after you have/get/do it/them/that/both/there, once/when/after you have got it/them/that/both
        your/the second/third/fourth/next task/job/step/goal/ is to/, comes/come second/next
        as a next/second/third step, right/straight/ after this/that is done
        your next/second/third task/job/step/goal
    """,
    Link.FIRST: """
        comes/come/ first, firstly, first of all, first off/up, first things first, first thing
        start/begin off/out/ by/with
        initially, to start/begin with/, before anything/everything else/, before doing anything else/
        before you do anything else/, your/the first task/job/step/goal is to/, the first thing to do is to/
    """,
    Link.LAST: """
        comes/come/ last, finally, lastly, last of all, at last, at/in the very/ end, finish/end/conclude off/up/ by
        finish/end off/up/ with, to finish off/up/, wrap things/it/ up by, last but not least
        your/the last/final task/job/step/goal is to/, the last thing to do is to/
    """,
    Link.EARLIER: """
        before that/this/which/then, beforehand, prior to that/this, before doing that/so/this/it
        before you do that/so/this/it/
    """,
    Link.AFTER: """
        only/right/just/immediately/comes/ after/once/when, as soon as, having, upon, following, not before/until
        wait until/till
    """,
    Link.BEFORE: "right/just/comes/ before, prior to, ahead of",
    Link.UNTIL: "until/till",
    Link.WHILE: """
        while/whilst, as you, all the while, meanwhile, in the meantime, at the same time, simultaneously, as you go
        along the way, on the/your way there/, en route, in the process, while doing so/it/that, while you are at it
        while/as you do so/it/that
    """,
    Link.PURPOSE: "in order to, so as to, so that/ you/we/i can/may/could, so that/",
    Link.NOT: """
        do/does/must/should/may/shall/ not ever/to/, never ever/to/, are/ not allowed/permitted/supposed to, neither, no
        refrain from, under no circumstances, at no point/time, on no account, it is forbidden to, are forbidden to/from
        keep/stop yourself/ from, resist the urge/temptation to, resist, instead of, rather than, so as not to
        so that/ you do/must not, must/should never
    """,
    Link.WITHOUT: "all/ without ever/",
    Link.AVOID: """
        avoid/avoiding/avoids/dodge/dodging/evade/evading/shun/sidestep, beware of/, watch/look/watching/looking out for
        keep/keeping/stay/staying/steer/steering well/far/ away/clear from/of, keep/keeping/stay/staying off of/
        keep/keeping/stay/staying out/outside of, stay/staying outside, be/being/ careful/wary around/near
        keep/keeping your distance from, be/being/ careful/wary/mindful of, keep/keeping your hands off, hands off
        go nowhere near
    """,
    Link.FORBIDDEN: """
        is/are strictly/ forbidden/prohibited/banned, is/are strictly/ off limits, is/are not allowed/permitted
        is/are out of bounds, must/should be avoided, is/are to be avoided, is/are not to be touched, is/are a no go/no
    """,
    Link.ANY_ORDER: """
        in/ any/either/whichever/whatever order, in any/whichever/whatever order you like/want/prefer/wish/choose/please
        in no particular order, the/ order does not matter, the/ order is irrelevant/unimportant/free, either way round
        the/ order is up to you, any/either order is fine, the/ order is not important
        it does not matter which is/comes/ first, i do not care/mind in/ which/what order
    """,
    Link.IN_ORDER: "in that/this/the exact/following/ order, in order/sequence/turn, one after the/ other/another",
    Link.MUST: """
        must/should/shall, need/needs/have/has/ought to, have/has got to, is/are going to, see to it that
        so that/ it is, make/making/be/being sure/certain to/that/, ensure/ensuring that/, be/being/ careful to/that/
        take/taking care to/that/, it is very/ important/essential/vital/crucial that/to/
    """,
    Link.FILLER: """
        please/pls/plz/kindly/just/simply/now/too/ok/okay/alright/hey/hi/hello/thanks/always/ever/already/somehow/so

                carefully/quickly/slowly/quietly/safely/gently/immediately/directly/accidentally/properly/straight/exactly/finely
        thoroughly/firmly/completely/fully/swiftly/promptly/cautiously/successfully/definitely/absolutely/really/neatly
        thank you, for me, all right, right away/now, at once, at least, at all costs/cost/times/
        at any point/time/cost, as fast/quickly/soon as possible, as fast/quickly/soon as you can, if you would/please
        whatever you do, asap, can/could/would/will you/u, would you mind, i/we would/ want/need/like/love you to
        let us, let me see you, go/come ahead/ and, whatever happens, try/trying and/to/, attempt to, do your best to/
        do not forget/fail to, never forget to, remember/remembering to/that/, manage/managed to, want to
        all you need/have to do is, it is time to, time to
        your/the only/main/ job/task/goal/mission/objective/aim/plan is to, throughout, the whole time, as well
        in total, a total of, you can, do the following, do/follow these steps/things/
        complete these/the following/ steps/tasks, here is the/your plan/task, here is what to do, good luck
        under any circumstances, no matter what, by any means, one by one, one at a time, that/which is/are, in a row
        by accident/mistake, off you, be a dear and, thanks/thank you/ a lot, thanks/thank you/ so/very much
        many thanks, thanks/thank you/ in advance, cheers, yo, listen up, good morning, today, tonight, for now, for us
        real/very quick/fast, fast, hurry up, be quick/quiet/gentle about/ it/, keep/stay quiet/calm/focused
        take your time, with care, very, if you could/can/will, if you do/would not mind, if you can manage it
        be so kind/good as to, do me a favor/favour and/
        it/that would be great/nice/good/helpful/lovely if you could/would/
        i/we would/ love/like/appreciate it if you could/would/
        when/once you get/have a/the chance/moment/minute/second, when/once you are ready, when you can, feel free to
        at your earliest/ convenience, without delay/hesitation/fail/rushing, straight away, in one piece, on your own
        i/we am/are asking you to, you had/ better, what i/we want/need you to do is, the idea/point/trick is to
        how about, why do not you, basically, actually, obviously, honestly, of course, by the way, briefly, lightly
        softly, rapidly, smoothly, steadily, silently, stealthily, bravely, boldly, nicely, roughly, evenly, securely
        tightly, correctly, efficiently, urgently, instantly, speedily, hastily, calmly, patiently, politely, vigorously
        generously, thinly, importantly, most importantly, above all, all the way, for good measure, once and for all
        that/which you are holding/carrying, in your inventory
    """,
}
_NO_ALTERNATIVES = "a plan has no alternatives. Choose one, or describe one event that covers them all"
_UNSUPPORTED = {
    "a plan has no conditions. Give the steps of one case": """
        if, unless, otherwise, else, in case, whenever, provided, as long as, depending, whether, every/each time
    """,
    _NO_ALTERNATIVES: "either, optionally, maybe, perhaps, instead, alternatively",
    "a plan has no optional steps. Ask for it or leave it out": """
        no need, need not, do/does not have/need to, not necessary/required
    """,
    "a plan needs a number of times. Give one": """
        everything, several, many, few, lots of, a lot of, plenty of, repeat, repeatedly, forever, at most, hundred
        more/less/fewer than, remaining, rest of, half a/an/the/of, enough
    """,
    "a plan has no clock. Leave the time out": "seconds/minutes/timesteps",
    "a plan has no exceptions. Name what to do and what never to do": """
        except, apart from, other than, only, nothing, none, skip, ignore, forget
    """,
    "events do not say where a thing lies from the agent. Name it as they do": """
        on/to your left/right, infront/behind you
    """,
}


def _spellings(table: str) -> Iterator[tuple[str, ...]]:
    for phrase in listed(table):
        for words in product(*(word.split("/") if len(word) > 1 else [word] for word in phrase.split())):
            yield tuple(word for word in words if word)


_PHRASES: dict[tuple[str, ...], Link | str] = {(mark,): Link.COMMA for mark in ",:()"}
for _reason, _table in _UNSUPPORTED.items():
    _PHRASES |= dict.fromkeys(_spellings(_table), _reason)
for _link, _table in _LINKS.items():
    _PHRASES |= dict.fromkeys(_spellings(_table), _link)
_PREFIXES = {phrase[:n] for phrase in _PHRASES for n in range(1, len(phrase) + 1)}

_HEADING = re.compile(
    r"^ *(your |the )?(to[ -]?do( list)?|checklist|step|task|instruction|plan|mission|quest|goal|objective|rule)s? *:"
    r"|^ *(two|three|four|five) (things|jobs|tasks|steps)( to do)? *:",
    re.MULTILINE,
)
_BULLET = re.compile(r"^[ \t]*(?:[-*+\u2022\u2013\u25e6\u25aa]+|\(?[a-h]\)|[a-h]\.(?= ))(?: ?\[ ?\])?", re.MULTILINE)
_ITEM_NUMBER = re.compile(r"(?<![^\s,;:])(?:step (\d{1,2})\b[.:),]?|\(?(\d{1,2})(?:\)|[.:](?!\d)))")
_IDIOMS = [
    (re.compile(pattern), restated, link)
    for pattern, restated, link in [
        ("us(?:e|ing) (.+?) to (.+)", r"\2 with \1", None),
        ("(.*)both ((?:an?|the) .+)", r"\1\2", None),
        ("leav(?:e|ing) (.+) (?:alone|untouched|be|in peace)", r"\1", Link.AVOID),
        ("mind(?:ing)? ((?:the|any) .+)", r"\1", Link.AVOID),
        ("giv(?:e|ing) (.+) a wide berth", r"\1", Link.AVOID),
        ("(?:let|letting|keep|keeping|leave|leaving) (.+) (?:a?sleep|sleeping)", r"wake \1", Link.NOT),
        ("(?:stop|prevent|keep) (the .+) from (\\w+ing)", r"\2 \1", Link.NOT),
        ("(?:stay|keep|remain)(?:ing)? alive|surviv(?:e|ing)|keep(?:ing)? (?:all )?your lives", "die", Link.NOT),
        ("(?:stay|keep|remain)(?:ing)? (?:unharmed|unhurt|uninjured|unscathed)", "take damage", Link.NOT),
        ("(?:(?:stay|keep)(?:ing)? (?:under|below|within|to)|obey(?:ing)?) (the .*limit)", r"exceed \1", Link.NOT),
        ("do (?:the same|likewise)(?: thing)? (?:with|for|to) (.+)", r"\1", None),
        ("(.+) you are (?:holding|carrying)", r"\1", None),
        ("(.+) where (.+) (?:is|are)", r"\1 \2", None),
        ("(?:spare|sparing) (.+)", r"\1", Link.AVOID),
        ("do (?:the|some) (\\w{3,})ing", r"\1ing", None),
    ]
]
_SUBJECT_WORDS = word_set("""
    you i we the are will to do agent robot player bot buddy friend mate pal dude hero adventurer chef captain commander
    driver pilot farmer explorer
""")
_SUBJECT_STARTS = DETERMINERS | word_set("it they you we i nothing")
_LOOSE_ENDS = word_set("the an to and or , not never you before after")
_STATES = word_set("is are was were")


@dataclass(eq=False)
class Clause:
    """The words between two links, and the links that belong to them."""

    words: list[str] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    readings: list[list[str]] = field(default_factory=list)  # with pronouns and shared words filled in, best first
    negation: Link | None = None
    maybe_forbidden: bool = False  # a goal that a nearby "not" may be meant to cover
    refers_back: bool = False
    presupposed: bool = False  # "once you have the key", which may recall an earlier step
    is_reason: bool = False  # "to keep warm", which need not be an event
    is_background: bool = False  # "the fence is broken", before "mend it"
    anticipated: bool = False  # "before you open the door", which may look ahead to a later one

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def form(self) -> str:
        """The form of the first word, as a verb."""
        return "gerund" if is_gerund(self.words[0]) else "past" if is_past(self.words[0]) else "plain"

    def has(self, *links: Link) -> bool:
        """Whether it has any of `links`."""
        return any(link in self.links for link in links)


def refusal(what: str, reason: str) -> InputError:
    """The error for a part of an instruction that is not read."""
    return InputError(f"cannot read {what[:200]!r}: {reason}")


def split_clauses(text: str, events: EventIndex) -> list[Clause]:
    """The clauses of an instruction, in the order of the text."""
    *clauses, ending = _split(_join_lines(tokens(_without_list_marks(text))), events)
    if not clauses:
        raise refusal(text.strip(), "it names no event")
    if ending.has(*NEGATIONS, *SUBORDINATORS, Link.OR, Link.THEN, Link.EARLIER):
        raise refusal(text.strip(), "its last words need a clause after them")
    clauses = [part for clause in _join_instruments(clauses) for part in _means_then_end(clause, events)]
    for clause in clauses:
        _simplify(clause, events)
    for clause in clauses[1:]:
        clause.is_reason = clause.has(Link.PURPOSE) and {Link.PURPOSE, Link.COMMA, Link.NOT}.issuperset(clause.links)
    _check_statements(clauses, events)
    _mark_prohibitions(clauses, events)
    _apply_order_remarks(clauses, ending)
    return clauses


def runs(clauses: list[Clause], *links: Link) -> list[list[Clause]]:
    """`clauses`, cut before each that has one of `links`."""
    cut: list[list[Clause]] = []
    for clause in clauses:
        if not cut or clause.has(*links):
            cut.append([])
        cut[-1].append(clause)
    return cut


def quoted(clauses: list[Clause]) -> str:
    """Several clauses, for a message."""
    return " ... ".join(clause.text for clause in clauses)


def has_verb(words: list[str], events: EventIndex) -> bool:
    """Whether `words` say what is done, which "the blue key" does not."""
    first = words[0]
    if events.exactly(words) or not _STATES.isdisjoint(words) or "be" in words or "been" in words:
        return True
    if first in DETERMINERS | PRONOUNS or first in NUMBERS or first.isdecimal() or first in ("both", "all", "every"):
        return is_past(words[-1]) and len(words) > 2
    if len(words) > 1 and words[1] in DETERMINERS | PRONOUNS and words[1:] != ["a"]:
        return first not in RELATIONS or first == "down"
    if events.is_noun(first) or is_attribute(first):
        return events.is_verb(first) and len(words) > 1 and not is_attribute(first)
    return first not in RELATIONS and not (len(words) == 1 and is_plural(first))


def starts_with_verb(words: list[str], events: EventIndex) -> bool:
    """Whether a verb begins `words`, where their place in the sentence does not tell."""
    if len(words) < 2 or not events.is_verb(words[0]) or is_past(words[0]) or is_gerund(words[0]):
        return False
    takes_object = words[1] in DETERMINERS | PRONOUNS
    return takes_object or (not events.is_noun(words[0]) and words[1][0].isalnum() and (words[1],) not in _PHRASES)


# Text into clauses


def _without_list_marks(text: str) -> str:
    """Turns each item of a list into a sentence."""
    text = _HEADING.sub("", _BULLET.sub(" ; ", "\n".join(text.casefold().lstrip("\ufeff").splitlines())))
    pieces, end, expected = [], 0, 1
    for mark in _ITEM_NUMBER.finditer(text):
        number, before = int(mark[1] or mark[2]), text[: mark.start()].rstrip(" \t")
        opens = not before or before[-1] in "\n.,;:"
        if opens and number not in (expected, 1):
            raise refusal(text.strip(), f"item {number} stands where item {expected} should")
        in_line = "\n" not in text[end : mark.start()] and re.match(r" *[^\W\d]", text[mark.end() :])
        if opens or (in_line and number == expected > 1):
            pieces.append(text[end : mark.start()])
            end, expected = mark.end(), number + 1
    return " ; ".join([*pieces, text[end:]])


def _join_lines(words: list[str]) -> list[str]:
    """A line's end stops a sentence, unless the line breaks off in the middle of one."""
    joined: list[str] = []
    for word, following in pairwise([*words, "."]):
        if word != "\n":
            joined.append(word)
        elif joined and joined[-1] not in _LOOSE_ENDS:
            joined += [] if following in ("and", "or") else ["."]
    return joined


def _split(words: list[str], events: EventIndex) -> list[Clause]:
    """The clauses of `words`. The last is empty, and holds the links that end the text."""
    clauses, i = [Clause()], 0
    while i < len(words):
        clause = clauses[-1]
        stop, link = _link_at(words, i, clause, events)
        if isinstance(link, str):
            raise refusal(_around(words, i), f"{' '.join(words[i:stop])!r} does not fit, as {link}")
        if link is None:
            clause.words += words[i:stop]
        elif link is Link.FORBIDDEN and clause.words:
            _forbid_subjects(clauses, events)
        elif link is not Link.FILLER:
            is_known = events.is_noun(clause.text) or events.is_verb(clause.text)
            is_name = words[i] in ("should", "must", "needs", "has") and len(clause.words) == 1 and not is_known
            if is_name or (_SUBJECT_WORDS.issuperset(clause.words) and not events.exactly(clause.words)):
                clause.words.clear()
            if clause.words and not _stays_in_clause(link, words, i, stop, clause):
                clauses.append(Clause())
            clauses[-1].links.append(Link.NOT if link is Link.FORBIDDEN else link)
            if link is Link.WHILE and words[stop - 1] in ("way", "route") and words[stop : stop + 1] == ["to"]:
                clauses[-1].words.append("go")
                clauses[-1].links.append(Link.EN_ROUTE)
        i = stop
    if _SUBJECT_WORDS.issuperset(clauses[-1].words):
        clauses[-1].words.clear()
    return [*clauses, Clause()] if clauses[-1].words else clauses


def _around(words: list[str], i: int) -> str:
    start = max((j + 1 for j in range(i) if not words[j][0].isalnum()), default=0)
    stop = next((j for j in range(i + 1, len(words)) if not words[j][0].isalnum()), len(words))
    return " ".join(words[start:stop])


def _is_boundary(words: list[str], i: int) -> bool:
    return i >= len(words) or not words[i][0].isalnum() or words[i] in ("and", "but", "then", "before", "after")


def _stays_in_clause(link: Link, words: list[str], start: int, stop: int, clause: Clause) -> bool:
    """Whether a link belongs to the words before it, as in "open the door next" and "the food must not burn"."""
    if words[start:stop] == ["no"]:  # "take no damage"
        return len(clause.words) == 1 or clause.words[-1] in RELATIONS
    if link is Link.NOT:
        has_subject = clause.words[0] in DETERMINERS | PRONOUNS or words[stop : stop + 1] == ["be"]
        return has_subject and words[start] in ("do", "does", "must", "should")
    if link in (*SEQUENCERS, Link.WHILE):
        return _is_boundary(words, stop) and words[start] not in ("then", "only", "while", "once", "when")
    return link in (Link.MUST, Link.ALSO)


def _link_at(words: list[str], i: int, clause: Clause, events: EventIndex) -> tuple[int, Link | str | None]:
    """Where the longest link or unsupported phrase at `i` stops, and its meaning. An ordinary word has none."""
    longest = i
    while longest < len(words) and tuple(words[i : longest + 1]) in _PREFIXES:
        longest += 1
    for stop in range(longest, i, -1):
        link = _PHRASES.get(tuple(words[i:stop]))
        if (
            words[i:stop] == ["only"]
            and not clause.words
            and {"after", "once", "when"} & set(_around(words, i).split())
        ):
            link = Link.FILLER  # "only open the door after ..."
        if words[i:stop] == ["instead"] and _is_boundary(words, stop) and {"not", "never"} & set(words[:i]):
            link = Link.FILLER  # "do not A; B instead"
        if words[i:stop] == ["so"] and clause.words and words[stop : stop + 1] and words[stop] in _SUBJECT_STARTS:
            link = Link.PURPOSE
        if words[i:stop] == ["behind", "you"] and clause.words and means((stem(clause.words[0]),), "close", "lock"):
            return stop, Link.FILLER
        if link and not events.quotes(words, i, stop) and _acts_as_link(link, words, i, stop, clause.words, events):
            return stop, link
    verb = words[i + 1 : i + 3]
    is_lone_verb = bool(verb) and _is_boundary(words, i + 2) and events.is_verb(verb[0]) and not events.is_noun(verb[0])
    is_lone_verb = is_lone_verb and len(clause.words) > 2
    if words[i] == "to" and (is_lone_verb or starts_with_verb(verb, events)) and not events.quotes(words, i, i + 1):
        uses = any(stem(word) == "use" for word in clause.words) and not events.exactly(clause.words)
        if not uses and clause.words[-1:] not in (["go"], ["proceed"], ["on"], ["get"]):
            return i + 1, Link.PURPOSE
    return i + 1, None


def _acts_as_link(link: Link | str, words: list[str], i: int, stop: int, said: list[str], events: EventIndex) -> bool:
    """Tells "first, go" from "the first door", "once you ring" from "ring once", and the like."""
    phrase, following = " ".join(words[i:stop]), words[stop] if stop < len(words) else "."
    ends = _is_boundary(words, stop)
    if said and said[-1] in ("the", "an", "your", "my") and phrase[0].isalnum() and not isinstance(link, str):
        return False
    if phrase in ("second", "third", "fourth", "fifth", "last", "next"):
        return not said or ends or (phrase == "next" and said[-1] != "a")
    if phrase == "once":
        return not said or not (ends or following in ("more", "again", "without", "while"))
    if phrase in ("upon", "following", "having"):
        return not said or is_gerund(following) or is_past(following)
    if phrase in ("at the end", "in the end"):
        return following != "of"
    if phrase == "yet":  # "not yet" limits a prohibition
        return not ends
    if phrase in ("so", "so that"):  # "so the soup does not burn", but not "so get the key"
        return link is Link.PURPOSE or not said
    if phrase == "straight":
        return following in RELATIONS
    if phrase == "behind you":
        return not PRONOUNS.intersection(said)
    if link in (Link.THEN, Link.EARLIER, Link.WHILE) and words[i] in ("once", "when", "after", "before", "as", "while"):
        # "Once you are done" is a link, but "once you are done mining" and "as you go to the door" begin clauses.
        is_main_verb = events.is_verb(following) and not (is_gerund(following) or is_past(following))
        return phrase in ("while", "as you") or ends or following == "you" or is_main_verb or (following,) in _PHRASES
    return True


def _forbid_subjects(clauses: list[Clause], events: EventIndex) -> None:
    """Reads "the lava and the spikes are forbidden" as "avoid the lava and the spikes"."""
    i = len(clauses) - 1
    while i and set(clauses[i].links) <= {Link.AND, Link.COMMA} and not has_verb(clauses[i - 1].words, events):
        i -= 1
    clauses[i].links.append(Link.AVOID)


def _join_instruments(clauses: list[Clause]) -> list[Clause]:
    """Reads "with the key, open the door" and "open the door, using the key" as one clause."""
    joined: list[Clause] = []
    for clause in clauses:
        last = joined[-1] if joined else None
        if clause.words[0] == "with" and clause.words[-2:] == ["in", "hand"]:
            clause.words = ["get", *clause.words[1:-2]]
            clause.links.append(Link.AFTER)
        if last and clause.links == [Link.COMMA] and clause.words[0] in ("with", "using"):
            last.words += clause.words
        elif last and clause.links == [Link.COMMA] and last.words[0] in ("with", "using"):
            last.words[:0] = clause.words
        else:
            joined.append(clause)
    return joined


def _means_then_end(clause: Clause, events: EventIndex) -> list[Clause]:
    """Reads "open the door by pulling the lever" as "pull the lever to open the door"."""
    match = re.fullmatch(r"(.+) by (\w+ing) (.+)", clause.text)
    if not match or not events.is_verb(match[2]) or clause.has(*NEGATIONS) or events.exactly(clause.words):
        return [clause]
    return [Clause([base_form(match[2]), *match[3].split()], clause.links), Clause(match[1].split(), [Link.PURPOSE])]


def _simplify(clause: Clause, events: EventIndex) -> None:
    """Leaves "getting the key" of "you have finished getting the key", and restates a few idioms."""
    words = clause.words
    while not events.exactly(words) and (lead := _lead_in(words, events)):
        words = words[lead:]
    clause.words = words
    for pattern, restated, link in _IDIOMS:
        if (match := pattern.fullmatch(clause.text)) and not events.exactly(words):
            clause.words = match.expand(restated).split()
            clause.links += [link] if link else []
            return


def _lead_in(words: list[str], events: EventIndex) -> int:
    """How many words at the start say nothing of the event."""
    if len(words) < 2:
        return 0
    first, second = words[:2]
    if first == "the" and second in ("agent", "robot", "player") and len(words) > 2:
        return 2
    for lead in (["proceed", "to"], ["go", "on", "to"], ["go", "to"], ["go"]):
        rest = words[len(lead) :]
        takes_object = starts_with_verb(rest, events) and rest[1] in {*DETERMINERS, *PRONOUNS, *RELATIONS, "yourself"}
        stands_alone = lead == ["go"] and len(rest) == 1 and events.is_verb(rest[0]) and not is_gerund(rest[0])
        is_verb = (takes_object or stands_alone) and rest[0] not in RELATIONS
        if words[: len(lead)] == lead and is_verb:
            return len(lead)
    is_perfect = first in ("have", "has", "had") and (is_past(second) or events.is_verb(second))
    is_helper = first in ("you", "i", "we", "will", "are") or (first == "to" and second not in DETERMINERS)
    is_aspect = stem(first) in ("finish", "do") and is_gerund(second)
    return int(is_helper or is_aspect or (is_perfect and not events.is_noun(second)))


def _check_statements(clauses: list[Clause], events: EventIndex) -> None:
    """Refuses "the door is locked", which asks for nothing, unless the next clause says what to do with the door."""
    asked = False
    for clause, following in pairwise([*clauses, Clause()]):
        asked = clause.has(Link.MUST, Link.PURPOSE, *SUBORDINATORS) or (asked and clause.links == [Link.AND])
        states = not _STATES.isdisjoint(clause.words) and not clause.has(*NEGATIONS)
        if states and not asked and not events.exactly(clause.words):
            names = [*map(stem, filter(events.is_noun, clause.words))]
            goes_on = not PRONOUNS.isdisjoint(following.words) or any(stem(w) in names[:1] for w in following.words)
            if not goes_on or clause.has(Link.THEN, Link.LAST, Link.OR) or following.has(Link.THEN):
                raise refusal(clause.text, "it says how things are, not what to do. Write it as a command")
            clause.is_background = True


# What a clause takes from its neighbours' links


def _mark_prohibitions(clauses: list[Clause], events: EventIndex) -> None:
    for i, clause in enumerate(clauses):
        earlier = clauses[i - 1] if i and clauses[i - 1].negation else None
        negations = [link for link in clause.links if link in NEGATIONS]
        if len(negations) > 1:
            raise refusal(clause.text, "it is negated twice")
        if negations:
            clause.negation = negations[0]
            if Link.STOP in clause.links[clause.links.index(negations[0]) :] and negations[0] is not Link.AVOID:
                raise refusal(clause.text, "put each prohibition's 'never' in the same sentence or item")
            if earlier and clause.links == [Link.WITHOUT]:
                raise refusal(f"{earlier.text} without {clause.text}", "a prohibition holds for the whole episode")
        elif earlier and not clause.has(*SUBORDINATORS, Link.WHILE, Link.BUT, Link.PURPOSE):
            series_end = next((later for later in clauses[i:] if later.links != [Link.COMMA]), clause)
            is_alternative = series_end.has(Link.OR) and not series_end.has(*NEGATIONS)
            is_parallel = clause.form == earlier.form == "gerund" and not clause.has(*SEQUENCERS)
            if is_alternative or is_parallel or not has_verb(clause.words, events):
                clause.negation = earlier.negation
            elif clause.form == "gerund" and not clause.has(*SEQUENCERS):
                raise refusal(quoted([earlier, clause]), "it is unclear whether the last is a step or a prohibition")
            else:
                clause.maybe_forbidden = not clause.has(*SEQUENCERS)
        if clause.has(Link.OR) and not (clause.negation and earlier):
            raise refusal(" or ".join(c.text for c in clauses[max(i - 1, 0) : i + 1]), _NO_ALTERNATIVES)


def _apply_order_remarks(clauses: list[Clause], ending: Clause) -> None:
    """Applies "in any order" and "in that order" to the steps that they speak of, by changing their links."""
    breaks = (Link.THEN, Link.LAST, Link.EARLIER, *SUBORDINATORS)
    for i, clause in enumerate([*clauses, ending]):
        for remark in (link for link in (Link.ANY_ORDER, Link.IN_ORDER) if link in clause.links):
            at = clause.links.index(remark)
            opens = not {Link.STOP, Link.THEN}.isdisjoint(clause.links[:at])
            closes = not {*breaks}.isdisjoint(clause.links[at:]) or clause.links[at + 1 : at + 2] == [Link.STOP]
            ahead = i == 0 or (clause is not ending and opens and not closes)
            scope = runs(clauses[i:], *breaks)[0] if ahead else runs(clauses[:i], *breaks)[-1]
            sentence = [step for step in runs(scope, Link.STOP)[0 if ahead else -1] if not step.negation]
            steps = sentence if len(sentence) > 1 else [step for step in scope if not step.negation]
            if len(steps) < 2 and remark is Link.ANY_ORDER and len(clauses) > 1:
                raise refusal(quoted(clauses), "it is unclear which steps may come in any order")
            for step in steps[1:]:
                kept = [link for link in step.links if link not in (Link.STOP, Link.COMMA, Link.AND)]
                step.links = [Link.AND if remark is Link.ANY_ORDER else Link.THEN, *kept]
