"""An instruction in English as a plan of events."""

from collections.abc import Sequence

from sb3_ext.errors import InputError
from sb3_ext.language.clauses import Clause, parse, refusal
from sb3_ext.language.matching import Event, EventIndex, NoEvent, index_events
from sb3_ext.language.plan import MAX_COUNT, Plan
from sb3_ext.language.sentence_model import DEFAULT_SENTENCE_MODEL
from sb3_ext.language.text import plain_sentence
from sb3_ext.language.vocabulary import DETERMINERS, NUMBERS, RELATIONS, is_plural


def read_plan(text: str, descriptions: Sequence[str], *, sentence_model: str | None = None) -> Plan:
    """The plan that `text` asks for, over the events that `descriptions` name.

    A clause in the events' own words needs no model; `sentence_model` judges the others.
    Raises `InputError` for a clause that fits no event or several, and for what a plan cannot hold.
    """
    plain_sentence(text)  # refuses what is not text, is empty or is too long
    events = index_events(tuple(descriptions))
    model = sentence_model or DEFAULT_SENTENCE_MODEL
    goals, prohibitions = parse(text, events)
    stages: list[list[str]] = []
    for clauses in goals:
        stage: list[str] = []
        for clause in clauses:
            event, count = _read_clause(clause, events, model)
            if clause.presupposed and any(event in earlier for earlier in stages):
                continue
            stage += [event] * (count or 1)
        if stage:
            stages.append(stage)
    avoid = []
    for clause in prohibitions:
        event, count = _read_clause(clause, events, model)
        if count not in (None, 1):
            raise refusal(clause.text, "a prohibition has no count")
        avoid.append(event)
    return Plan(stages, avoid)


def _read_clause(clause: Clause, events: EventIndex, model: str) -> tuple[str, int | None]:
    """The description of the clause's event, and the number of times if it gives one."""
    forbidden = clause.negation is not None
    readings = [_take_count(words, events) for words in clause.readings]
    try:
        for words, count in readings:
            if event := events.by_own_words(words, forbidden=forbidden):
                return event.description, count
        for words, count in readings:
            if event := events.by_model(words, model, forbidden=forbidden):
                return event.description, count
        reason = "it fits no event"
    except NoEvent as error:
        raise refusal(clause.text, str(error)) from None
    except InputError as error:
        reason = f"it is not in the events' own words, and {error}"
    raise refusal(
        clause.text, f"{reason}. The nearest events are {', '.join(map(repr, events.nearest(readings[0][0])))}"
    )


def _take_count(words: list[str], events: EventIndex) -> tuple[list[str], int | None]:
    if events.exactly(words):
        return words, None
    for i, word in enumerate(words):
        n = (
            int(word)
            if word.isdecimal()
            else NUMBERS.get(word, {"twice": 2, "thrice": 3, "once": 1, "couple": 2, "both": 2, "pair": 2}.get(word))
        )
        if n is None:
            continue
        times = words[i + 1 : i + 2] in (["times"], ["time"])
        if (
            word in ("twice", "once", "thrice")
            or times
            or (i + 1 < len(words) and not (i and events.is_noun(words[i - 1]) and i > 1))
        ):
            if not 0 < n <= MAX_COUNT:
                raise refusal(" ".join(words), f"a count is from 1 to {MAX_COUNT}")
            return [w for w in words[:i] if w != "all"] + words[i + 1 + (times or words[i + 1 : i + 2] == ["of"]) :], n
    return words, None
