"""The words that a clause leaves to its neighbours: pronouns, shared verbs and shared nouns."""

import re
from itertools import pairwise

from sb3_ext.language.reader.clauses import Clause, has_verb, quoted, refusal
from sb3_ext.language.reader.links import SUBORDINATORS, Link
from sb3_ext.language.reader.matching import EventIndex
from sb3_ext.language.reader.vocabulary import (
    DETERMINERS,
    NUMBERS,
    PRONOUNS,
    RELATIONS,
    as_command,
    attribute_family,
    is_attribute,
    is_plural,
    name_stem,
    singular,
    stem,
    word_set,
)

_COORDINATORS = {Link.AND, Link.COMMA, Link.OR, Link.THEN}
_QUANTIFIERS = DETERMINERS | NUMBERS.keys() | word_set("more other both")
_AGAIN = re.compile(r"do (it|that|this|so) (again|once more|(?P<times>\w+ more times?|twice more))")
# What a clause means if its own words fit no event.
_LAST_RESORTS = [
    (re.compile(pattern), meaning)
    for pattern, meaning in [
        (
            "(escape|leave|exit|make (your|an) (escape|exit)|(get|(find|make) (your|a) way) out)"
            "( of t?here| (of |from )?(the|this) (dungeon|maze|level|place))?",
            "reach the exit",
        ),
        (r"(escape|leave|exit|get out of) (the|this) \w+ (through|via|by) (?P<way>.+)", r"escape through \g<way>"),
        ("(season|sprinkle|flavou?r) (?P<where>.+) with (?P<what>.+)", r"add \g<what> to \g<where>"),
        ("(any|all) (?P<acts>\\w+s)", r"\g<acts>"),
        ("(leave|exit|get out of) (the|this) room", "enter another room"),
        ("((any|all) )?(damage|harm|injury)", "take damage"),
        ("deaths?", "die"),
        ("(load|put|pack|place|stack) (?P<what>.+) (in|into|onto) (?P<where>the .+)", r"load \g<where> with \g<what>"),
        ("(get|go|move|cross) to the (other|far) side of (?P<what>.+)", r"get past \g<what>"),
        ("(any |a |all )?collisions? (?P<what>with .+)", r"collide \g<what>"),
        ("(cause?|do|inflict|deal) (any )?(damage|harm) to (?P<what>.+)", r"damage \g<what>"),
        (
            "(gather|collect|get|harvest|fetch|obtain|grab|chop|cut)( up)?( some)? (wood|timber|lumber|logs)",
            "chop down a tree",
        ),
        ("(take|make|hang|go|bear) (a |the )?(?P<side>left|right)( turn)?", r"turn \g<side>"),
        ("(go|do some) fishing|fish", "catch a fish"),
        ("(do the )?wash(ing)? up", "wash the dishes"),
        ("turn in( for the night)?|hit the (hay|sack)", "sleep"),
        ("(increase|raise|boost|improve) (the|your) score", "score points"),
    ]
]


def fill_in(clauses: list[Clause], events: EventIndex) -> None:
    """Sets each clause's readings, in which it stands on its own."""
    for clause, following in reversed(list(pairwise(clauses))):
        if _COORDINATORS.issuperset(following.links) and not has_verb(following.words, events):
            _share_noun(clause, following, events)
    for i, clause in enumerate(clauses):
        earlier = clauses[i - 1].readings[0] if i else []
        if events.exactly(clause.words):
            clause.readings = [clause.words]
            continue
        if earlier and not clauses[i - 1].negation and (again := _AGAIN.fullmatch(clause.text)):
            clause.readings = [[*words, *(again["times"] or "").split()] for words in clauses[i - 1].readings]
            clause.refers_back = True
            continue
        words = _with_noun(clause, earlier, events)
        if not (has_verb(words, events) or clause.is_reason):
            clause.readings = _with_verb(words, clause, earlier, events)
        elif words == _verb_of(words) and (shared := _shared_object(clause, clauses[i + 1 : i + 3], events)):
            clause.readings = [[*words, *shared], words]  # "open and close the door"
            clauses[i + 1].refers_back = True
        else:
            clause.readings = [words]
        clause.refers_back |= i > 0 and not {"its", "there", "again"}.isdisjoint(words)
        if not PRONOUNS.isdisjoint(words):
            _resolve_pronoun(clauses, i, events)
        noun, *rest = clause.readings[0]
        if events.is_noun(noun) and not events.is_verb(noun) and rest and rest[0] in DETERMINERS - {"a"}:
            # A noun used as a verb: "salt the soup", "photograph the crater".
            clause.readings += [["add", noun, "to", *rest], ["take", "a", noun, "of", *rest]]
        for text in dict.fromkeys(map(as_command, [clause.words, clause.readings[0]])):
            clause.readings += [m.expand(to).split() for idiom, to in _LAST_RESORTS if (m := idiom.fullmatch(text))]


def _is_label(word: str) -> bool:
    return attribute_family(name_stem(word)) == "label"


def _things(words: list[str], events: EventIndex) -> list[list[str]]:
    """What a later "it" may stand for: the direct object, then the objects of prepositions."""
    things: list[list[str]] = [[]]
    words = words[: words.index("times") - 1] if "times" in words[2:] else words
    is_command = has_verb(words, events) and words[0] not in _QUANTIFIERS and words[1:2] not in (["is"], ["are"])
    for word in words[is_command:]:
        if word in RELATIONS or word in ("is", "are", "has", "have", "been", "be"):
            things.append([])
        elif word == "the":
            things.append([word])
        elif word not in ("again", "twice", "once", "back", "going", "open", "shut"):
            things[-1].append(word)
    return [t for t in things if any(map(events.is_noun, t)) or (len(t) > 1 and t[0] in DETERMINERS and t[-1] != "way")]


def _verb_of(words: list[str]) -> list[str]:
    """The "pick up" of "pick up the key", and the "make your way to" of "make your way to the door"."""
    end = next((i + 1 for i in range(1, len(words)) if words[i] == "way" or words[i - 1 : i + 1] == ["it", "to"]), 1)
    while end < len(words) and (words[end] in RELATIONS or words[end] in ("away", "hold", "rid", "back", "go")):
        end += 1
    return words[:end]


def _share_noun(clause: Clause, following: Clause, events: EventIndex) -> None:
    """Reads "the red and blue keys" as "the red key and the blue key", and "rooms 1 and 2" likewise."""
    last = clause.words[-1]
    if _is_label(last) and len(following.words) == 1 and _is_label(following.words[0]) and len(clause.words) > 1:
        clause.words[-2] = singular(clause.words[-2])
    elif is_attribute(last) and not _is_label(last) and not any(map(events.is_noun, clause.words[1:-1])):
        family = attribute_family(name_stem(last))
        parallel = [i for i, word in enumerate(following.words[:-1]) if attribute_family(name_stem(word)) == family]
        if parallel and not events.exactly([word for word in clause.words if word not in _QUANTIFIERS] or [last]):
            noun = parallel[0] + 1
            following.words[noun] = singular(following.words[noun])
            clause.words += following.words[noun:]


def _with_noun(clause: Clause, earlier: list[str], events: EventIndex) -> list[str]:
    """Completes "the blue one", "the blue", "another", "two more" and "the matching door" from the clause before."""
    words = clause.words
    things = _things(earlier, events) if earlier else []
    if not things:
        return words
    thing = [word for word in things[0] if word not in _QUANTIFIERS and not word.isdecimal()]
    if len(words) == 1 and _is_label(words[0]) and _is_label(things[0][-1]):
        return [*things[0][:-1], *words]
    if not thing:
        return words
    *attributes, noun = sorted(thing, key=is_attribute, reverse=True)  # also of "the key that is yellow"
    if attributes and not {"matching", "corresponding"}.isdisjoint(words):
        return [new for word in words for new in (attributes if word in ("matching", "corresponding") else [word])]
    if words[1:] == ["one"] and events.is_verb(words[0]):
        clause.refers_back = True
        return [words[0], "a", *attributes, singular(noun)]
    if words[-1] in ("another", "more") and words[-2:-1] != ["once"] and not any(map(events.is_noun, words[1:])):
        return [*words, *attributes, singular(noun)]
    has_one = words[-1] in ("one", "ones") and len(words) > 1
    rest = words[:-1] if has_one else words
    if has_one and (rest[-1] == "another" or rest[-1] in RELATIONS):
        return [*rest, *attributes, singular(noun)]
    is_bare = all(is_attribute(word) or word in DETERMINERS for word in rest) and not events.is_noun(rest[-1])
    if (has_one or is_bare) and is_attribute(rest[-1]) and any(map(is_attribute, attributes)):
        return [*rest, singular(noun)]
    return words


def _with_verb(words: list[str], clause: Clause, earlier: list[str], events: EventIndex) -> list[list[str]]:
    """Gives "the blue key" the verb of the clause before. The thing of "avoid the lava" or "no salt" needs none."""
    stands_alone = clause.has(Link.AVOID, Link.WITHOUT) or (clause.has(Link.NOT) and words[0] not in DETERMINERS)
    if stands_alone or not earlier or not has_verb(earlier, events):
        return [words]
    if len(_things(earlier, events)) > 1 and RELATIONS.keys().isdisjoint(words) and "with" not in earlier:
        raise refusal(f"{' '.join(earlier)} ... {clause.text}", "give each thing a verb of its own")
    verb = earlier[:1] if words[0] in RELATIONS else _verb_of(earlier)
    particle = earlier[-1:] if earlier[-1] in ("up", "down", "on", "off") and len(verb) < len(earlier) else []
    shared = [*verb, *particle, *words]
    return [shared, words] if clause.negation and clause.has(Link.OR, Link.AND) else [shared]


def _shared_object(verb: Clause, later: list[Clause], events: EventIndex) -> list[str]:
    for clause in later:
        if verb.is_reason or clause.negation or not _COORDINATORS.issuperset(clause.links):
            break
        if things := _things(clause.words, events):
            return things[0]
    return []


def _resolve_pronoun(clauses: list[Clause], i: int, events: EventIndex) -> None:
    """Gives a reading for each thing that the pronoun may stand for, the latest first."""
    clause = clauses[i]
    words = clause.readings[0]
    at = next(j for j, word in enumerate(words) if word in PRONOUNS)
    if at and stem(words[at - 1]) == "make" and not RELATIONS.keys().isdisjoint(words[at + 1 : at + 2]):
        return  # "make it to the exit"
    sources = [source.readings[0] for source in reversed(clauses[:i])]
    if clause.has(*SUBORDINATORS) and not sources:  # "before you drop it, pick up the key"
        sources = [source.words for source in clauses[i + 1 : i + 2] if PRONOUNS.isdisjoint(source.words)]
    things = [thing for source in sources[:4] for thing in _things(source, events)]
    if not things:
        raise refusal(clause.text, f"nothing tells what {words[at]!r} is")
    is_one_of_several = i > 1 and clauses[i - 1].has(Link.AND) and not has_verb(clauses[i - 1].words, events)
    is_clear = len(things) == 1 or (is_plural(things[0][-1]) and not is_one_of_several)
    if words[at] == "them" and not is_clear and words[at - 1] != "with":
        raise refusal(quoted(clauses[i - 1 : i + 1]), "name each thing in place of 'them'")
    clause.refers_back = True
    clause.readings = [[*words[:at], *thing, *words[at + 1 :]] for thing in things]
