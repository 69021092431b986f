"""An instruction cut into clauses at the words that link them, with its prohibitions marked."""

import re
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, takewhile

from sb3_ext.errors import InputError
from sb3_ext.language.reader.links import (
    JOINERS,
    NEGATIONS,
    NO_ALTERNATIVES,
    PHRASES,
    PREFIXES,
    SEQUENCERS,
    SUBORDINATORS,
    Link,
)
from sb3_ext.language.reader.matching import EventIndex
from sb3_ext.language.reader.phrases import tokens, verb_first
from sb3_ext.language.reader.vocabulary import (
    ADJECTIVES,
    DETERMINERS,
    NUMBERS,
    PRONOUNS,
    RELATIONS,
    as_command,
    base_form,
    is_attribute,
    is_gerund,
    is_past,
    is_plural,
    means,
    singular,
    stem,
    word_set,
)

_HEADINGS = word_set("""
    task job chore errand step thing item plan list checklist todo agenda routine schedule procedure recipe instruction
    order direction mission quest goal objective aim priority idea point trick rule note reminder assignment here
""")
# A heading with one of these changes the meaning of what follows it.
_CAVEATS = word_set("""
    optional bonus extra possible alternative choose forbidden banned prohibited illegal bad wrong dangerous reverse
    reversed backwards twice times completed finished done old yesterday hazard danger mistake
""")
_RANKS = {"first": Link.FIRST, "last": Link.LAST, "final": Link.LAST}
_RANKS |= dict.fromkeys(("second", "third", "fourth", "fifth", "next"), Link.THEN)
_BULLET = re.compile(r"^[ \t]*(?:[-*+\u2022\u2013\u25e6\u25aa]+|\(?[a-h]\)|[a-h]\.(?= ))(?: ?\[ ?\])?", re.MULTILINE)
_ITEM_NUMBER = re.compile(r"(?<![^\s,;:])(?:step (\d{1,2})\b[.:),]?|\(?(\d{1,2})(?:\)|[.:](?!\d)))")
_IDIOMS = [
    (re.compile(pattern), restated, link)
    for pattern, restated, link in [
        ("use (.+?) to (.+)", r"\2 with \1", None),
        ("(.*)both ((?:an?|the|be) .+)", r"\1\2", None),
        ("keep it (?:off|out of|away from) (.+)", r"\1", Link.AVOID),
        ("leave (.+) (?:alone|untouched|be|in peace)", r"\1", Link.AVOID),
        ("mind ((?:the|any) .+)", r"\1", Link.AVOID),
        ("give (.+) a wide berth", r"\1", Link.AVOID),
        ("(?:let|keep|leave) (.+) (?:a?sleep|sleeping)", r"wake \1", Link.NOT),
        ("(the .+) (?:stay|remain)s? a?sleep", r"wake \1", Link.NOT),
        ("(?:stop|prevent|keep) (the .+) from (\\w+ing)", r"\2 \1", Link.NOT),
        ("(?:keep|leave) (?:every |each |all )?(.+) un(damaged|harmed|hurt|broken|opened)", r"\2 \1", Link.NOT),
        ("(?:stay|keep|remain) alive|survive|keep (?:all )?your lives", "die", Link.NOT),
        ("(?:stay|keep|remain) (?:unharmed|unhurt|uninjured|unscathed)", "take damage", Link.NOT),
        ("(?:(?:stay|keep) (?:under|below|within|to)|obey) (the .*limit)", r"exceed \1", Link.NOT),
        ("(?:stay|remain) (?:on|within|inside) (the .+)", r"leave \1", Link.NOT),
        ("do (?:the same|likewise)(?: thing)? (?:with|for|to) (.+)", r"\1", None),
        ("(.+) (?:you are (?:holding|carrying)|allowed|permitted)", r"\1", None),
        ("(.+) (?:is|are) what (?:you|i|we) (?:want|need)", r"get \1", None),
        ("there (?:is|are) (.+) (?:that|which) needs? (\\w+ing)", r"\2 \1", None),
        ("(the .+) (?:goes|belongs) ((?:beside|in|into|on|onto) the .+)", r"put \1 \2", None),
        ("(.+) where (.+) (?:is|are)", r"\1 \2", None),
        ("spare (.+)", r"\1", Link.AVOID),
        ("do (?:the|some) (\\w{3,})ing", r"\1ing", None),
    ]
]
_SUBJECT_WORDS = word_set("""
    you i we the are will to do agent robot player bot buddy friend mate pal dude hero adventurer chef captain commander
    driver pilot farmer explorer astronaut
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
    _spell_out_appositives(clauses, events)
    _share_predicates(clauses, events)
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
    return takes_object or (not events.is_noun(words[0]) and words[1][0].isalnum() and (words[1],) not in PHRASES)


# Text into clauses


def _without_list_marks(text: str) -> str:
    """Turns each item of a list into a sentence."""
    text = _BULLET.sub(" ; ", "\n".join(text.casefold().lstrip("\ufeff").splitlines()))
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
        if link in (None, Link.MUST, Link.COMMA) and _ends_heading(words, i, stop, clause.words, events):
            clause.links += [_RANKS[word] for word in clause.words if word in _RANKS]
            clause.maybe_forbidden = {"last", "thing"} <= set(clause.words)  # "the last thing to do is to die"
            clause.words.clear()
        elif isinstance(link, str):
            raise refusal(_around(words, i), f"{' '.join(words[i:stop])!r} does not fit, as {link}")
        elif words[i] == ":" and _is_summary(clause, words[stop : stop + 2], events):
            raise refusal(clause.text, "it is unclear whether this comes before the steps after the colon, or last")
        elif link is None:
            clause.words += words[i:stop]
        elif link is Link.FORBIDDEN and clause.words:
            _subjects(clauses, events).links.append(Link.AVOID)
        elif link is not Link.FILLER:
            is_known = events.is_noun(clause.text) or events.is_verb(clause.text)
            is_name = words[i] in ("should", "must", "needs", "has") and len(clause.words) == 1 and not is_known
            if is_name or (_SUBJECT_WORDS.issuperset(clause.words) and not events.exactly(clause.words)):
                clause.words.clear()
            if clause.words and not _stays_in_clause(link, words, i, stop, clause):
                clauses.append(Clause())
            owner = clauses[-1]
            if link is Link.FIRST and owner.words and owner.links == [Link.AND]:  # "get the key and the coin first"
                owner = next((c for c in reversed(clauses) if c.words and has_verb(c.words, events)), owner)
            owner.links.append(Link.NOT if link is Link.FORBIDDEN else link)
            if link is Link.WHILE and words[stop - 1] in ("way", "route") and words[stop : stop + 1] == ["to"]:
                clauses[-1].words.append("go")
                clauses[-1].links.append(Link.EN_ROUTE)
        i = stop
    if _SUBJECT_WORDS.issuperset(clauses[-1].words):
        clauses[-1].words.clear()
    return [*clauses, Clause()] if clauses[-1].words else clauses


def _is_heading(words: list[str], events: EventIndex) -> bool:
    """Whether `words` only announce what follows, as "morning chores" and "your next job" do."""
    others = [word for word in words if singular(word) not in _HEADINGS and word not in _RANKS]
    asks = any(events.is_noun(w) or (events.is_verb(w) and w not in ("do", "need", "want")) for w in others)
    # Not "cancel the order", "one of these tasks" or "the last thing you want".
    warns = re.search(r"^\w+ the |\b(one|two|any|some) of |last.* (want|need)", " ".join(words))
    return len(others) < len(words) and not (asks or warns or _CAVEATS.intersection(words) or events.exactly(words))


def _ends_heading(words: list[str], start: int, stop: int, said: list[str], events: EventIndex) -> bool:
    """Whether a colon, an "is to" or an "is" before a verb follows a heading."""
    phrase, following = words[start:stop], words[stop : stop + 2]
    before_verb = phrase == ["is"] and starts_with_verb(following, events)
    closes = ":" in phrase or before_verb or (phrase == ["is", "to"] and following[:1] != ["be"])
    return closes and _is_heading(said, events)


def _is_summary(clause: Clause, following: list[str], events: EventIndex) -> bool:
    """Whether a colon stands between two commands, as in "reach the goal: get the key"."""
    is_goal = bool(clause.words) and has_verb(clause.words, events) and not clause.has(*NEGATIONS, *SUBORDINATORS)
    is_goal = is_goal and _STATES.isdisjoint(clause.words) and any(map(events.is_noun, clause.words))
    return is_goal and starts_with_verb(following, events) and PRONOUNS.isdisjoint(following)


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
        return has_subject and words[start] in ("do", "does", "must", "should", "is", "are")
    if link in (*SEQUENCERS, Link.WHILE):
        may_open = words[start] in ("once", "when") and words[stop : stop + 1] not in ([], ["."], ["!"])
        return _is_boundary(words, stop) and not may_open and words[start] not in ("then", "only", "while")
    return link in (Link.MUST, Link.ALSO)


def _link_at(words: list[str], i: int, clause: Clause, events: EventIndex) -> tuple[int, Link | str | None]:
    """Where the longest link or unsupported phrase at `i` stops, and its meaning. An ordinary word has none."""
    longest = i
    while longest < len(words) and tuple(words[i : longest + 1]) in PREFIXES:
        longest += 1
    for stop in range(longest, i, -1):
        link = PHRASES.get(tuple(words[i:stop]))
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
        goes_on = clause.words[-1:] in (["go"], ["proceed"], ["on"], ["get"])
        if not (uses or goes_on or (verb[0] == "do" and _is_heading(clause.words, events))):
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
    if phrase in ("at the end", "in the end", "take care", "taking care"):
        return following != "of"
    if phrase == "yet":  # "not yet" limits a prohibition
        return not ends
    if phrase in ("so", "so that"):  # "so the soup does not burn", but not "so get the key"
        return link is Link.PURPOSE or not said
    if phrase in ("is to", "are to"):  # "the key is to the left"
        return following not in DETERMINERS
    if phrase == "straight":
        return following in RELATIONS
    if phrase == "behind you":
        return not PRONOUNS.intersection(said)
    if link in (Link.THEN, Link.EARLIER, Link.WHILE) and words[i] in ("once", "when", "after", "before", "as", "while"):
        # "Once you are done" is a link, but "once you are done mining" and "as you go to the door" begin clauses.
        is_main_verb = events.is_verb(following) and not (is_gerund(following) or is_past(following))
        starts_anew = is_main_verb or following == "you" or (following,) in PHRASES
        starts_anew |= words[stop - 1] in ("that", "this") and not DETERMINERS.isdisjoint(words[stop : stop + 2])
        return phrase in ("while", "as you") or ends or starts_anew
    return True


def _subjects(clauses: list[Clause], events: EventIndex) -> Clause:
    """The first of the bare things that are joined to the last clause, as in "the lava and the spikes are ..."."""
    i = len(clauses) - 1
    while i and {*JOINERS, Link.MUST, Link.NOT}.issuperset(clauses[i].links) and _is_bare(clauses[i - 1], events):
        i -= 1
    return clauses[i]


def _is_bare(clause: Clause, events: EventIndex) -> bool:
    """Whether a clause names a thing and not what to do with it: "the key", "I want the key"."""
    is_wish = clause.words[0] in ("want", "need") and verb_first(clause.words)[0] == clause.words
    return is_wish or not has_verb(clause.words, events)


def _share_predicates(clauses: list[Clause], events: EventIndex) -> None:
    """Reads "the red door and the box must be opened" as "open the red door and the box"."""
    for i, clause in enumerate(clauses):
        first, (verb, *rest) = _subjects(clauses[: i + 1], events), verb_first(clause.words)[0]
        has_subject = clause.words[0] == rest[0] if rest else False
        opens = first is clauses[0] or not JOINERS.issuperset(first.links or JOINERS)
        if first is not clause and opens and has_subject and is_past(verb) and clause.words[-1] == verb:
            first.words = [base_form(verb), *first.words[first.words[0] in ("want", "need") :]]
            first.links += [link for link in clause.links if link not in JOINERS]
            clause.words, clause.links = rest, [link for link in clause.links if link in JOINERS]


def _spell_out_appositives(clauses: list[Clause], events: EventIndex) -> None:
    """Reads "open both doors, the red one and the blue one" as "open the red door and the blue door"."""

    def attributes(clause: Clause, noun: str) -> list[str]:
        words = [word for word in clause.words if word not in (*DETERMINERS, "one") and stem(word) != stem(noun)]
        return words if all(map(is_attribute, words)) and not clause.has(Link.STOP, Link.OR, *NEGATIONS) else []

    for head in list(clauses):
        *verb, noun = head.words
        items = list(takewhile(partial(attributes, noun=noun), clauses[clauses.index(head) + 1 :]))
        said = [2 if word == "both" else NUMBERS[word] for word in verb if word == "both" or word in NUMBERS]
        verb = [word for word in verb if word not in (*DETERMINERS, *NUMBERS, "both")]
        adds_up = len(items) > 1 and said in ([], [len(items)]) if is_plural(noun) else len(items) == 1 and not said
        if not (adds_up and events.is_noun(noun) and items[0].has(Link.COMMA)) or any(map(is_attribute, verb)):
            continue
        if not items[0].has(Link.THEN) and (is_plural(noun) or items[0].words[-1] == "one"):
            for item in items:
                item.words = ["the", *attributes(item, noun), singular(noun)]
            items[0].words[:0] = verb
            items[0].links = head.links + [link for link in items[0].links if link is not Link.COMMA]
            clauses.remove(head)


def _join_instruments(clauses: list[Clause]) -> list[Clause]:
    """Reads "with the key, open the door" and "open the door, using the key" as one clause."""
    joined: list[Clause] = []
    for clause in clauses:
        last = joined[-1] if joined else None
        if clause.words[0] == "with" and clause.words[-2:] == ["in", "hand"]:
            clause.words = ["get", *clause.words[1:-2]]
            clause.links.append(Link.AFTER)
        elif clause.words[0] == "with" and is_past(clause.words[-1]) and (not last or clause.has(Link.STOP, Link.THEN)):
            del clause.words[0]  # "with the key collected"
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
        words = as_command(words[lead:]).split() if words[lead - 1] == "to" else words[lead:]
    clause.words = words
    for pattern, restated, link in _IDIOMS:
        match = pattern.fullmatch(clause.text) or pattern.fullmatch(as_command(words))
        if match and not events.exactly(words):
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
    if lead := re.match(r"(go|move on|proceed|continue)( on)?( to)? ", " ".join(words)):
        length = len(lead[0].split())
        verb, *rest = words[length:]
        takes_object = bool(rest) and (rest[0] in {*DETERMINERS, *PRONOUNS, *RELATIONS, "yourself"} or is_past(rest[0]))
        acts = takes_object and (is_gerund(verb) or starts_with_verb(words[length:], events))
        acts |= lead[0] == "go " and not (is_gerund(verb) or is_past(verb) or events.is_noun(verb))
        if acts and events.is_verb(verb) and verb not in RELATIONS:
            return length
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
        # "Avoid the lava, it is hot" and "get the key, because the door is locked" ask for nothing more.
        describes = clause.words[:2] in (["it", "is"], ["they", "are"]) and clause is not clauses[0] and not asked
        describes &= all(stem(word) in ADJECTIVES or is_attribute(word) for word in clause.words[2:])
        if states and (describes or clause.links[-1:] == [Link.BECAUSE]):
            clause.is_background = True
        elif clause.has(Link.BECAUSE):
            raise refusal(clause.text, "it is unclear whether this reason asks for anything. Leave it out")
        elif states and not asked and not events.exactly(clause.words):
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
        elif earlier and not clause.has(*SUBORDINATORS, Link.WHILE, Link.BUT, Link.PURPOSE, Link.BECAUSE):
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
            raise refusal(" or ".join(c.text for c in clauses[max(i - 1, 0) : i + 1]), NO_ALTERNATIVES)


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
