"""The words that link an instruction's clauses, and those that ask for what a plan cannot hold."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import product

from sb3_ext.language.reader.vocabulary import listed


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
    BECAUSE = auto()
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
JOINERS = {Link.AND, Link.COMMA}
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
        once/when/after you are/have done/finished with/ that/this/it/, once/when/after you arrive there/, on arrival
        with/ that done, having done that/so/this, after doing that/so/this, at which point, follow that/it up/ with/by
        once/when/after you have/get/do it/them/that/both/there, once/when/after you have got it/them/that/both
        comes/come/is second/third/next, is the/your second/third/next step/task/job/, as a next/second/third step
        right/straight/ after this/that is done
    """,
    Link.FIRST: """
        comes/come/is/ first, firstly, first of all, first off/up, first things first, first thing
        start/begin off/out/ by/with, kick things/ off by/with, is the/your first step/task/job
        initially, to start/begin with/, before anything/everything else/, before doing anything else/
        before you do anything else/
    """,
    Link.LAST: """
        comes/come/is/ last, finally, lastly, last of all, at last, at/in the very/ end, finish/end/conclude off/up/ by
        finish/end off/up/ with, to finish off/up/, wrap things/it/ up by, last but not least
        is the/your last/final step/task/job
    """,
    Link.EARLIER: """
        before that/this/which/then, beforehand, prior to that/this, before doing that/so/this/it
        before you do that/so/this/it/
    """,
    Link.AFTER: """
        only/right/just/immediately/comes/ after/once/when, having, upon, following, not before/until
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
    Link.BECAUSE: "because, since",
    Link.NOT: """
        do/does/must/should/may/shall/ not ever/to/, never ever/to/, are/ not allowed/permitted/supposed to, neither, no
        refrain from, under no circumstances, at no point/time, on no account, it is forbidden to, are forbidden to/from
        keep/stop yourself/ from, resist the urge/temptation to, resist, instead of, rather than, so as not to
        so that/ you do/must not, must/should never, is/are not/never to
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
        is/are out of bounds, must/should be avoided, is/are to be avoided, is/are not an option
        is/are a no go/no zone/area/
    """,
    Link.ANY_ORDER: """
        in/ any/either/whichever/whatever order, in any/whichever/whatever order you like/want/prefer/wish/choose/please
        in no particular order, the/ order does not matter, the/ order is irrelevant/unimportant/free, either way round
        the/ order is up to you, any/either order is fine, the/ order is not important
        it does not matter which one/ is/comes/you/ do/ first, i do not care/mind in/ which/what order
    """,
    Link.IN_ORDER: "in that/this/the exact/following/ order, in order/sequence/turn, one after the/ other/another",
    Link.MUST: """
        must/should/shall, need/needs/have/has/ought to, have/has got to, is/are going/ to, see to/ it/ that
        so that/ it is, make/making/be/being sure/certain to/that/, ensure/ensuring that/, be/being/ careful to/that/
        take/taking care to/that/, it is very/ important/essential/vital/crucial that/to/
    """,
    Link.FILLER: """
        please/pls/plz/kindly/just/simply/now/too/ok/okay/alright/hey/hi/hello/thanks/always/ever/already/somehow/so
        carefully/quickly/slowly/quietly/safely/gently/immediately/directly/accidentally/properly/straight/exactly/finely
        thoroughly/firmly/completely/fully/swiftly/promptly/cautiously/successfully/definitely/absolutely/really/neatly
        thank you, for me, all right, right away/now, at once, at least, at all costs/cost/times/, as follows
        at any point/time/cost/stage, as fast/quickly/soon as possible, as fast/quickly/soon as you can
        if you would/please, whatever else/ you do, asap, can/could/would/will you/u, would you mind
        i/we would/ want/need/like/love you to, let us, let me see you, go/come ahead/ and, whatever happens
        try/trying and/to/, attempt to, do your best to/, do not forget/fail to, never forget to
        remember/remembering to/that/, manage/managed to, want to, all you need/have to do is, it is time to, time to
        no more and/ no less, throughout, the whole time, as well, in total, a total of, you can, do the following
        do/follow these steps/things/, complete these/the following/ steps/tasks, here is the/your plan/task, good luck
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
        i/we am/are asking you to, i/we am/are going to need you to, you had/ better, what i/we want/need you to do is
        i/we would like, how about, why do not you, basically, actually, obviously, honestly, of course, by the way
        briefly, lightly, softly, rapidly, smoothly, steadily, silently, stealthily, bravely, boldly, nicely, roughly
        evenly, securely, tightly, correctly, efficiently, urgently, instantly, speedily, hastily, calmly, patiently
        politely, vigorously, generously, thinly, importantly, most importantly, above all, all the way
        for good measure, once and for all, that/which you are holding/carrying, in your inventory
    """,
}
NO_ALTERNATIVES = "a plan has no alternatives. Choose one, or describe one event that covers them all"
_UNSUPPORTED = {
    "a plan has no conditions. Give the steps of one case": """
        if, unless, otherwise, else, in case, whenever, provided, as long as, depending, whether, every/each time
    """,
    NO_ALTERNATIVES: "either, optionally, maybe, perhaps, instead, alternatively",
    "a plan has no optional steps. Ask for it or leave it out": """
        no need, need not, do/does not have to, do/does not need, not necessary/required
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


PHRASES: dict[tuple[str, ...], Link | str] = {(mark,): Link.COMMA for mark in ",:()"}
for _reason, _table in _UNSUPPORTED.items():
    PHRASES |= dict.fromkeys(_spellings(_table), _reason)
for _link, _table in _LINKS.items():
    PHRASES |= dict.fromkeys(_spellings(_table), _link)
PREFIXES = {phrase[:n] for phrase in PHRASES for n in range(1, len(phrase) + 1)}
