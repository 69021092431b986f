"""The order that an instruction's links put its goals in."""

from sb3_ext.language.reader.clauses import Clause, has_verb, quoted, refusal, runs
from sb3_ext.language.reader.links import NEGATIONS, SEQUENCERS, SUBORDINATORS, Link
from sb3_ext.language.reader.matching import EventIndex
from sb3_ext.language.reader.vocabulary import stem

Stages = list[list[Clause]]

_UNCLEAR = "the order is unclear; put the steps in order, with 'then' between them"
_THROUGHOUT = "a prohibition holds for the whole episode. Give it a sentence of its own, with 'never'"
_STATIVE_VERBS = frozenset(map(stem, ["hold", "carry", "have", "stand", "wear"]))


def in_stages(clauses: list[Clause], events: EventIndex) -> Stages:
    """The clauses that are goals, as stages. The X of "do not X until Y" becomes a goal."""
    stages: Stages = []
    closing: Stages = []  # of a "finish by ..." that comes first in the text
    latest = 0  # where the latest step's stages begin
    cursor: int | None = None  # after "but first", where the rest of that sentence goes
    is_summary = False  # "Reach the exit. First, ...": no later sentence has a clear place
    for sentence in runs(clauses, Link.STOP):
        cursor = None
        for step in _steps(sentence, events):
            head, new = step[0], _step_stages(step, events)
            if not new:
                if head.has(*SEQUENCERS) and len(clauses) > len(step) and not head.has(Link.LAST):
                    raise refusal(quoted(step), _THROUGHOUT)
            elif cursor is not None and not head.has(Link.EARLIER):
                if head.has(Link.LAST) or (head.has(Link.COMMA) and not is_summary):
                    raise refusal(quoted(sentence), _UNCLEAR)
                stages[cursor:cursor] = new
                cursor += len(new)
            elif is_summary or (stages and head.has(Link.WHILE) and head.has(Link.STOP)):
                raise refusal(quoted(step), _UNCLEAR)
            elif stages and (head.has(Link.EARLIER) or (head.has(Link.FIRST) and not head.has(*SUBORDINATORS))):
                if head.has(Link.FIRST) and len(stages) > 1:
                    raise refusal(quoted(step), _UNCLEAR)
                for displaced in stages[latest]:
                    displaced.anticipated = True
                stages[latest:latest] = new
                cursor, is_summary = latest + len(new), head.has(Link.FIRST) and head.has(Link.STOP)
            elif stages and head.has(Link.ALSO) and not head.has(*SEQUENCERS):
                if len(stages) > 1 or len(new) > 1:
                    raise refusal(quoted(step), _UNCLEAR)
                stages[0] += new[0]
            elif head.has(Link.LAST) and not stages and not closing:
                closing = new
            else:
                latest = len(stages)
                stages += new
    return stages + closing


def _steps(sentence: list[Clause], events: EventIndex) -> list[list[Clause]]:
    """A sentence, cut at each "then" and wherever else a main clause starts afresh."""
    steps = [sentence[:1]]
    for i in range(1, len(sentence)):
        if _starts_step(steps[-1], sentence[i:], events):
            steps.append([])
        steps[-1].append(sentence[i])
    return steps


def _starts_step(step: list[Clause], rest: list[Clause], events: EventIndex) -> bool:
    """Whether the first of `rest` starts a new step, or goes on with `step`."""
    clause = rest[0]
    fronted = step[0].has(*SUBORDINATORS, Link.PURPOSE)
    if fronted and not any(_is_main(other, events) for other in step[1:]):
        return False
    if clause.has(*SUBORDINATORS):
        # "..., and once B, C" starts a step; "... once B" and "..., but only after B" do not.
        has_main = any(_is_main(other, events) and not other.negation for other in runs(rest, Link.THEN)[0][1:])
        if has_main and clause.has(Link.BUT, Link.COMMA) and not clause.has(Link.AND, Link.THEN, Link.LAST):
            raise refusal(quoted(step + rest), _UNCLEAR)
        return clause.has(Link.THEN, Link.LAST) or (has_main and clause.has(Link.AND))
    if step[0].has(Link.BEFORE) and clause.has(Link.THEN):  # "before A, B, then C"
        if clause.has(Link.COMMA) and not any(other.has(Link.FIRST) for other in step[1:]):
            raise refusal(quoted(step + rest), _UNCLEAR)
        return False
    trailing = next((other for other in reversed(step[1:]) if other.has(*SUBORDINATORS)), None)
    if trailing and not fronted and not clause.negation and not clause.has(Link.PURPOSE):
        # A clause stays in "after you A" if it is parallel to A: "after getting A and opening B".
        if clause.form == trailing.form != "plain" or not (has_verb(clause.words, events) or clause.has(*SEQUENCERS)):
            return False
        return clause.links != [Link.AND] or (trailing.form == "gerund" and clause.form == "plain")
    return clause.has(*SEQUENCERS)


def _is_main(clause: Clause, events: EventIndex) -> bool:
    """Whether a clause can be the main one that follows a fronted "after ..." or "before ..."."""
    if clause.has(Link.AND, Link.OR, Link.BUT, Link.WITHOUT, Link.WHILE, Link.PURPOSE, *SUBORDINATORS):
        return False
    return clause.has(*NEGATIONS) or (has_verb(clause.words, events) and clause.form == "plain")


def _step_stages(step: list[Clause], events: EventIndex) -> Stages:
    """The stages of a main part and of the "after", "before" and "until" parts around it."""
    start = 0
    if step[0].has(*SUBORDINATORS, Link.PURPOSE):
        start = next((i for i in range(1, len(step)) if _is_main(step[i], events)), 0)
        if not start and step[0].has(*SUBORDINATORS):
            raise refusal(quoted(step), "it lacks a main clause, or the comma before one")
    main, *trailing = runs(step[start:], *SUBORDINATORS)
    parts = trailing + runs(step[:start], *SUBORDINATORS)
    if parts:
        _settle_negation(main, parts, is_trailing=bool(trailing))
    stages = _coordinate(main)
    for number, part in enumerate(parts):
        head, new = part[0], _coordinate(part)
        comes_first = head.has(Link.AFTER)
        if head.negation or head.has(Link.UNTIL):
            raise refusal(quoted(step), "a plan cannot hold 'until', or wait for what does not happen")
        for clause in part:
            clause.presupposed, clause.anticipated = comes_first, not comes_first
        if number and head.has(Link.AND) and comes_first == parts[number - 1][0].has(Link.AFTER):
            stages[0 if comes_first else -1] += [clause for stage in new for clause in stage]
            continue
        if (
            0 < number < len(trailing)
            and comes_first != parts[0][0].has(Link.AFTER)
            and not head.has(Link.BUT, Link.AND)
        ):
            raise refusal(quoted(step), _UNCLEAR)
        stages = new + stages if comes_first else stages + new
    return stages


def _settle_negation(main: list[Clause], parts: list[list[Clause]], *, is_trailing: bool) -> None:
    """Reads "do not X until Y" as "X after Y", and refuses any other prohibition that is limited in time."""
    head = parts[0][0]
    limited = main[-1] if is_trailing else main[0]
    if not limited.negation or (limited is not main[0] and limited.has(Link.WITHOUT, Link.WHILE)):
        return
    if len(parts) > 1 or len(main) > 1 or limited.negation is not Link.NOT or not head.has(Link.UNTIL, Link.BEFORE):
        raise refusal(quoted([*main, *parts[0]]), _THROUGHOUT)
    limited.negation, limited.maybe_forbidden = None, True
    head.links = [Link.AFTER if link in SUBORDINATORS else link for link in head.links]


def _coordinate(clauses: list[Clause]) -> Stages:
    """The stages of clauses that commas and "and" join. Commas alone give an order; "A, B and C" does not."""
    goals = [clause for clause in clauses if not (clause.negation or clause.is_background)]
    if len(goals) > 1 and (end := next((goal for goal in goals if goal.has(Link.EN_ROUTE)), None)):
        return [*_coordinate([goal for goal in goals if goal is not end]), [end]]  # "on your way to the exit"
    for goal in goals:
        accompanies = goal.has(Link.WHILE) or (goal.form == "gerund" != goals[0].form and not goal.has(Link.THEN))
        if accompanies and len(goals) > 1:
            raise refusal(quoted(clauses), "a plan cannot ask for one thing in the course of another")
        if goal.has(Link.WHILE) and stem(goal.words[0]) in _STATIVE_VERBS:
            raise refusal(quoted(clauses), _THROUGHOUT)
        goal.presupposed |= goal.has(Link.WHILE)
    stages: Stages = []
    for i, goal in enumerate(goals):
        in_list = any(later.has(Link.AND, Link.ALSO) for later in goals[i:])
        goes_on = len(goals) == 2 and goals[0].has(Link.THEN, Link.FIRST) and goal.readings[0][0] == goal.words[0]
        by_comma = goal.has(Link.COMMA) and not goal.has(Link.BUT) and (goes_on or not in_list)
        if not stages or by_comma or goal.refers_back or goal.has(Link.PURPOSE, Link.THEN):
            stages.append([])
        stages[-1].append(goal)
    return stages
