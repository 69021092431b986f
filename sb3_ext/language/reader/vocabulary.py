"""The everyday English that the instruction reader knows without a model: word forms, synonyms and attributes."""

import re
from collections.abc import Sequence
from functools import lru_cache


def listed(text: str) -> list[str]:
    """The entries of a table, which commas and line ends separate."""
    return [entry for part in re.split("[,\n]", text) if (entry := part.strip())]


def word_set(text: str) -> frozenset[str]:
    """The words of a table."""
    return frozenset(text.split())


_PAST_FORMS = {
    form: verb
    for verb, *forms in map(
        str.split,
        listed("""
        beat beaten, become became, begin began begun, bend bent, bite bitten, blow blew blown, break broke broken
        bring brought, build built, burn burnt, buy bought, catch caught, choose chose chosen, come came, creep crept
        deal dealt, die died, dig dug, dive dove, do did done, draw drew drawn, drink drank drunk, drive drove driven
        eat ate eaten, fall fell fallen, feed fed, fight fought, find found, flee fled, fling flung, fly flew flown
        free freed, freeze froze frozen, get got gotten, give gave given, go went gone, hang hung, have had
        hear heard, hide hid hidden, hold held, keep kept, lay laid, lead led, leap leapt, light lit, lose lost
        make made, meet met, overtake overtook overtaken, pay paid, ride rode ridden, ring rang rung, rise risen
        run ran, say said, see saw seen, shear shorn, withdraw withdrew withdrawn, grow grew grown
        sell sold, send sent, shake shook shaken, shoot shot, sing sang sung, sink sank sunk, sit sat, slay slew slain
        sleep slept, slide slid, smite smote, sneak snuck, sow sown, speak spoke spoken, spend spent, spill spilt
        spin spun, stand stood, steal stole stolen, stick stuck, strike struck, sweep swept, swim swam swum
        sting stung, swing swung, take took taken, teach taught, tear tore torn, tell told
        throw threw thrown, tie tied, tread trod trodden, untie untied, wake woke woken, wear wore worn
        win won, write wrote written
        """),
    )
    for form in forms
}
_ODD_FORMS = _PAST_FORMS | dict(
    map(
        str.split,
        listed("""
        dying die, tying tie, lying lie, goes go, does do, has have, lives life, knives knife, shelves shelf
        wolves wolf, thieves thief, loaves loaf, men man, children child, people person, mice mouse, feet foot
        """),
    )
)
_SHORT_SYLLABLE = re.compile("[^aeiou]*[aeiou][^aeiouwxy]")  # "hop", whose final e in "hope" makes another word


@lru_cache(maxsize=16384)
def stem(word: str) -> str:
    """What the tenses or numbers of a word share, after the first step of Porter's stemmer (1980)."""
    word = _ODD_FORMS.get(word, word)
    if is_plural(word):
        word = word[:-1]
    if (ending := re.search("(?<!e)ed$|ing$", word)) and re.search("[aeiouy]", base := word[: ending.start()]):
        word = base + "e" if _SHORT_SYLLABLE.fullmatch(base) else base
    if len(word) > 2 and word.endswith("e") and not _SHORT_SYLLABLE.fullmatch(word[:-1]):
        word = word[:-1]
    if len(word) > 2 and word[-1] == word[-2] and word.isalpha():
        word = word[:-1]
    return word[:-1] + "i" if len(word) > 2 and word.endswith("y") else word


def base_form(word: str) -> str:
    """The "close" of "closed" and of "closing"."""
    if not (is_past(word) or is_gerund(word)):
        return word
    base = _PAST_FORMS.get(word) or _SPELLED_VERBS.get(stem(word))
    return base or re.sub("i$", "y", stem(word)) + "e" * bool(re.search("([cuvz]|[^aeiou]at|[^aeiourl]l)$", stem(word)))


def as_command(words: Sequence[str]) -> str:
    """A clause or a description in the imperative, so that tense does not count as a difference."""
    return " ".join([*map(base_form, words[:1]), *words[1:]])


def is_plural(word: str) -> bool:
    """Whether `word` ends as a plural does."""
    return len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us", "is"))


def singular(word: str) -> str:
    """The "box" of "boxes"."""
    if not is_plural(word):
        return word
    return _ODD_FORMS.get(word) or re.sub("(?<=ch|sh|ss|.x|to)es$|s$", "", re.sub("(?<=..)ies$", "y", word))


def is_past(word: str) -> bool:
    """Whether `word` is a past tense or a past participle."""
    regular = len(word) > 3 and word.endswith("ed") and not word.endswith("eed") and word != "shed"
    return regular or word in _PAST_FORMS


def is_gerund(word: str) -> bool:
    """Whether `word` is a form such as "opening", which "ring" is not."""
    return word.endswith("ing") and not stem(word).endswith("ing")


DETERMINERS = word_set("a an the some any another your my its their his her our this that these those whatever")
PRONOUNS = word_set("it them him")
NUMBERS = dict(
    zip(
        listed("""
        zero, one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, thirteen, fourteen, fifteen
        sixteen, seventeen, eighteen, nineteen, twenty, thirty, forty, fifty, sixty, seventy, eighty, ninety
        """),
        [*range(20), *range(20, 100, 10)],
        strict=True,
    )
)


def _by_first(table: str) -> dict[str, str]:
    """Maps each word of an entry to the entry's first."""
    return {word: words[0] for words in map(str.split, listed(table)) for word in words}


RELATIONS = _by_first("""
    at against up down out, through via, in into inside within on onto upon atop, to, for, of, by
    beside alongside near, over across above, under below beneath underneath, from off outside, with using
    behind, infront, around past, between
""")
# Relations that do not set two events apart, as "step in" and "step on" do not. A direct object has None.
PLAIN_RELATIONS = frozenset([None, "at", "in", "to", "for", "of"])
OPPOSITE_PARTICLES = {"up": "down", "down": "up", "on": "off", "off": "on", "in": "out", "out": "in"}

# Words that a sentence model finds alike, though each excludes the others of its line.
_ATTRIBUTES = {
    "colour": "red green blue purple yellow grey black white orange pink brown violet cyan magenta teal",
    "material": "wood stone iron gold silver bronze copper steel diamond glass plastic brass leather",
    "place": "left right middle top bottom front back north south east west northeast northwest southeast southwest",
    "size": "small medium large long short tall",
    "turn": "clockwise anticlockwise forward backward",
    "rank": "first second third fourth fifth sixth seventh eighth ninth tenth last",
    "state": "hot cold wet dry empty full clean dirty raw cooked",
    "depth": "inner outer",
    "age": "old new young",
    "weight": "heavy lightweight",
    "match": "matching corresponding opposite",
}
_FAMILY = {stem(word): family for family, words in _ATTRIBUTES.items() for word in words.split()}


def attribute_family(word: str) -> str | None:
    """The kind of attribute that a stem is, if it is one. The "2" of "room 2" and the "B" of "shelf B" are labels."""
    return "label" if len(word) == 1 or any(c.isdigit() for c in word) else _FAMILY.get(word)


_SPELLINGS = {
    stem(word): stem(first)
    for word, first in _by_first("""
        grey gray, middle centre center central, left leftmost, right rightmost, top upper topmost, bottom lower lowest
        back rear, north northern, south southern, east eastern, west western, wood wooden, gold golden, last final
        large big huge bigger larger, small little tiny smaller, anticlockwise counterclockwise
        first 1st, second 2nd, third 3rd
    """).items()
} | {stem(word): str(number) for word, number in NUMBERS.items()}


def name_stem(word: str) -> str:
    """The stem of a noun or an adjective, the same for "grey" and "gray" and for "two" and "2"."""
    return _SPELLINGS.get(stem(word), stem(word))


def is_attribute(word: str) -> bool:
    """Whether `word` is a colour, a side, a label or the like."""
    return attribute_family(name_stem(word)) is not None


def _stems(text: str) -> frozenset[str]:
    return frozenset(map(name_stem, text.split()))


# These do not change which thing is meant, unless the events use them.
ADVERBS = _stems("yourself me us you there here back again away more anything well")
ADJECTIVES = _stems("""
    nearest closest nearby single extra additional different other next own whole entire fresh nice good quick
    coloured colored shiny rusty deadly dangerous nasty evil pesky sharp sleeping burning molten precious tasty ripe
    trusty magic sturdy deep waiting finished poor lovely delicious juicy yummy handy proper decent brand pointy hungry
    scary creepy annoying stupid damn wretched fearsome mighty slumbering rolling moving roaming wandering lurking cozy
    cosy warm roaring glowing gleaming bubbling simmering locked hidden available necessary required usual
""")
PORTIONS = _stems("""
    square tile cell spot space piece bit pinch dash chunk lump block unit splash sip cup glass bottle bowl pot bunch
    handful batch touch sprinkle slice helping portion load pile stack bundle vein deposit swig dose flask vial
    door lid
""")
DESCRIPTIVE_FAMILIES = frozenset(["size", "state", "age", "weight"])
GENERAL_NOUNS = _stems("food enemy monster")
AMOUNTS = _stems("points damage health score reward money")  # "score 50 points" is not 50 events

# An entry is the names of one thing. Two names that share no entry are of different things, which a sentence model
# cannot tell: it finds "oven" nearer to "stove" than "lorry" is to "truck".
_NAMES = """
    door/gate/doorway, exit/way out, goal/target/destination/finish/finish line, room/chamber, area/zone/region/section
    box/crate/carton, box/parcel/package/packet, chest/trunk/coffer, ball/sphere/orb, lever/handle/switch, button/switch
    pit/hole/chasm/pitfall, lava/magma, spike/spike trap, ledge/platform, rope/cord/vine, stairs/staircase/steps
    coin/gold coin/gold piece, gem/jewel/gemstone, amulet/necklace/pendant/talisman, potion/elixir, health/healing
    sword/blade, pickaxe/pick, stone/rock/cobblestone, wood/log/timber/lumber, fire/campfire/bonfire/flame
    lamp/lantern/light, workbench/crafting table/bench/work table, enemy/monster/foe/opponent, ghost/spectre/phantom
    worker/employee/staff/staff member/person/human/anyone/anybody/coworker/colleague, villager/townsfolk/person
    truck/lorry/van, car/vehicle, ship/boat/vessel, ship/spaceship/spacecraft, asteroid/meteor, dock/bay
    conveyor/conveyor belt/belt, shelf/rack, label/tag/sticker, barcode/bar code/code, restricted/forbidden/prohibited
    meal/dinner/lunch/supper/food/dish, dish/plate, stove/burner/hob/cooker/stovetop/heat, fridge/refrigerator
    soup/broth/stew/pot/food, bucket/pail, cup/mug, sofa/couch, trash/rubbish/garbage/litter, chicken/hen
    mail/post/letter, phone/telephone/call, photo/picture/photograph/image/snapshot, sample/specimen, antenna/aerial
    bin/trash/rubbish/garbage/trash can/dustbin, carpet/rug, laundry/clothes/washing, plant/houseplant, crop/plant/field
    passenger/rider/customer, pedestrian/person/anyone/anybody/someone, worker/someone/somebody/personnel/workman
    corn/maize, produce/vegetable/goods, message/signal/transmission, engine/motor, seat belt/seatbelt, zombie/undead
    coin/gold/money/cash, dragon/beast, television/tv, bike/bicycle, bag/sack/backpack, shop/store, house/home
    tyre/tire, medicine/medication/drug/pill, doctor/physician, grass/lawn, customer/guest/client/patron, guard/sentry
    oven, freezer, microwave, window, wall, floor, table, chair, bed, tent, ladder
    bridge, key, water, onion, garlic, tomato, potato, carrot, apple, banana, wheat, corn, rice, salt, pepper, sugar
    tea, coffee, milk, egg, cat, dog, cow, sheep, goat, pig, horse, axe, shovel, bow, shield, fork, spoon, knife, moon
    sun, planet, tree, flower, duck, rabbit, wolf, spear, dagger, armor/armour, coal, goblin, skeleton, mars, baby
"""
NAME_GROUPS: dict[tuple[str, ...], set[int]] = {}
for _group, _names in enumerate(listed(_NAMES)):
    for _name in _names.split("/"):
        NAME_GROUPS.setdefault(tuple(map(name_stem, _name.split())), set()).add(_group)

# A line is one sense: verbs that mean it, then after the bar those that may mean it when nothing fits better.
_SENSES = """
pick up, grab, take, get, fetch, collect, gather, obtain, acquire, retrieve, snatch, snag, seize, nab, scoop up, \
    get hold of, catch hold of, grab hold of, take hold of, get hands on, grasp, procure, pocket | have, hold, lift, \
    find, secure, claim, recover, steal, swipe, loot, hoist, earn, gain, bag, round up, go for, pluck, pull out, \
    track down, hunt down, equip, arm with, take possession of, help to, lay hands on, lay hold of, pick out, win, \
    pick, seek, seek out, look for, search for, need, want, snap
drop, put down, set down, let go of, release, lay down, discard, ditch, get rid of, dispose of | throw away, dump, \
    let fall
put, place, set, lay, position, deposit, insert, stick, stow, store | move, drop, put down, set down, lay down, \
    bring, carry, leave, take, get, load, deliver, drop off, transfer, pop, push, throw, toss, return
deliver, bring, give, hand, hand over, drop off, hand in | take, carry, return, get, transport, haul, drop, run, \
    run down, administer, pass, present, submit, turn in, supply, serve
move, transfer, transport, relocate, shift | take, bring, carry, haul, wheel, push, drag, get, deliver, escort
reach, go to, get to, arrive, visit, walk to, head to, head home, head for, move to, navigate to, travel to, approach, \
    come to, make way to, make it to, make it onto, make it into, find way to, proceed to, run to, drive to, \
    return to, go, head, navigate, travel, proceed, make for, end up, fly to, sail to, swim to, hurry, rush, dash, \
    sprint, race, stop at, stop off at, stop by, swing by, report to, advance to | find, move, walk, run, drive, \
    roll, enter, \
    touch, step, stand, land, finish, end, leap, climb, swing, get on, get onto, be, face, jump, hop, park, locate, \
    make run for, escape through, leave through, exit through, leave by, leave via, cross to, climb to, \
    wander, stroll, sneak, creep, crawl, march, jog, steer, come, continue, get back, pull up, pull into, show up, \
    make beeline for, make break for, make dash for, get out through, get out via, check in, touch down, \
    flee through, flee to, escape to, escape via, seek, seek out, look for, search for
enter, go into, go in, get into, walk into, step into, move into, head into, go inside, get inside, \
    get in | go to, get to, reach, visit, move, go, walk, drive, head, step, wander, stray, cross, set foot, proceed, \
    advance, move to, walk to, head to, drive to, proceed to, advance to, find, explore, trespass, venture, \
    make way to, be, roll, pull into
leave, exit, escape, get out of, go out of, depart, flee | get out, go off, get off, step off, drive off, run off, \
    veer off
touch, step, hit, collide, bump, crash, run into, fall, walk into, tread, stand, walk on, land, smash into, \
    tumble, bang into, ram | walk, run, go, enter, go into, go in, get into, get in, step into, drive, trip, slip, \
    stumble, plunge, drop, jump, set foot, knock, run over, strike, contact, wander, end up, trigger, approach, \
    move into, brush, slip on
open, open up | unlock, crack open, pry open, push open, pull open, throw open, swing open, force open, loot, \
    unseal, go through, walk through, get through, pass through, look inside, look in, peek inside, peek in, raid, \
    take lid off, lift lid off, remove lid from
unlock, unbolt, unlatch | open
close, shut, slam | seal, latch, push shut, pull shut
lock, bolt | secure
turn on, switch on, get going, activate, power on, power up, start, start up, enable, fire up, flip on, put on, \
    boot | light, ignite, heat, heat up, trigger, engage, use, run
turn off, switch off, deactivate, power off, power down, shut off, shut down, disable, stop, flip off, \
    turn out | kill, cut, put out, put off, extinguish
light, light up, ignite, kindle, set fire to, get burning | start, make, build, set up, fire up, get going
extinguish, put out, douse, blow out, snuff, quench
climb up, go up, ascend, scale, get up, head up, move up, walk up, clamber up, climb to top of, come up, \
    run up | climb, take up, take, use, scramble up, make way up
climb down, go down, descend, get down, head down, move down, walk down, clamber down, climb to bottom of, \
    come down, slide down, run down | climb, take down, take, use, scramble down, make way down, drop down
jump, leap, hop, vault, spring | get on, get onto, grab, catch, swing, climb, grab hold of, catch hold of, land
pass, get past, go past, walk past, sneak past, slip past, make it past, get by, run past, move past, overtake, \
    bypass | jump over, leap over, hop over, get over, get around, go around, clear, cross, sneak by, slip by, \
    get beyond, jump, leap, hop, go through, get through, drive through, run through, fly through
cross, go across, get across, walk across, traverse | go over, get over, walk over, pass
kill, defeat, slay, beat, destroy, eliminate, take out, take down, vanquish, finish off, dispatch, wipe out, \
    murder | fight, get rid of, deal with, strike down, cut down, shoot, smash, hunt, fight off, bring down, put down, \
    attack, take on, battle, hunt down, fend off, beat up, overcome, do away with, put end to, dispose of
attack, strike, punch, fight, assault, stab | hit, hurt, harm, injure, shoot, swing at
shoot, fire, fire at, blast | hit, launch, destroy, take out, ignite
damage, break, smash, wreck, crush, shatter, ruin | destroy, harm, dent, crack, hurt
crack, crack open, break open | break, open
die, lose life, get killed, perish, be killed, waste life
take damage, get hurt, get injured, get damaged, get wounded, lose health, get harmed, suffer damage | get hit, \
    take hit
make, craft, build, construct, create, assemble, forge, put together, produce, manufacture, fashion, \
    erect, smith, fabricate | set up, put up, prepare, get, brew, place
chop, cut, slice, dice, mince, chop up, cut up, slice up, dice up | hack, cube
chop down, cut down, fell, hack down | chop, cut, knock down, take down, bring down, harvest
mine, dig, dig up, dig out, quarry, extract, excavate, unearth | get, collect, gather, obtain, harvest, fetch, break
harvest, pick, reap, pluck | collect, gather, get, bring in
eat, consume, devour, munch, snack on, gobble, feed on | have, swallow
drink, sip, gulp, chug, quaff, swig | have, consume, swallow, use, take, down
wash, clean, rinse, scrub, wipe, mop, wash up, clean up, swab, wipe down | do, soap, clear, sanitize, sanitise
cook | bake, fry, roast, grill, boil, prepare, make, heat
burn, scorch, char, overcook, singe
stir, mix, whisk, blend, swirl
add, pour, sprinkle, put in, throw in, toss in, season with | put, use, mix in, stir in, season, throw, toss, shake
serve, dish up, serve up, plate up, dish out | plate, deliver, bring out, present
push, press, shove, nudge, tap, click | hit, activate, use, move, operate, trigger
pull, yank, tug, drag, pull on | flip, use, operate, activate, throw, work, trigger, move
flip, toggle, flick, switch | use, hit, press, throw, activate, operate
throw, toss, hurl, fling
catch, capture, trap, reel in | get, hook, land, grab, snag
rescue, save, free, liberate | release, help, recover
ring, sound, chime, honk, beep, toot | strike, hit, blow
charge, recharge, charge up, get charged, get recharged | top up, refill, fill up, power up, replenish, top off, \
    juice up, plug in, restore
fill, refill, fill up, top up, refuel, get refuelled | load, restock, replenish
empty, drain, pour out | dump, take out, throw out, clear out
load, load up, reload | fill, fill up, pack, pack up
unload | empty
repair, fix, mend, patch, patch up, fix up | restore, seal, plug
scan | read, check
inspect, examine, check, look at, study | read, survey
talk to, speak to, talk with, speak with, chat with, greet, say hello to, say hi to, welcome | meet, ask
sleep, rest, nap, go to sleep, go to bed, lie down, doze
wake, wake up, awaken, rouse, waken | disturb, startle, alert, stir
score, earn, rack up | get, gain, collect, win, make, increase, raise, boost, pick up, rake in
buy, purchase | get
raise, lift, hoist, elevate | pick up, put up, pull up, haul up, bring up, run up
lower, let down | drop, take down, put down, bring down
plant, sow
water, irrigate
finish, complete | do, solve, finish off, wrap up
trample, stomp | step, tread, walk on, crush, squash
answer | pick up, take, get
launch, deploy | send, send out, release, fire, extend, unfold, open
park | pull into, pull in, put, leave
fasten, buckle, buckle up, strap | put on, do up, secure, wear
vacuum, hoover | clean, sweep
pay | settle, cover
turn, rotate, spin, twist
wear, put on, equip, don | get into, slip on, pull on, strap on
remove, take off | take out, pull out, pull, clear, get rid of
send, transmit, mail, post, send off, relay | beam, upload, radio, broadcast, dispatch
reply to, respond to, answer
attend, join, take part in | go to, head to, sit in on
log in, log on, log into, sign in, sign into
log out, log off, sign out
crash, wreck
run out of, run out, use up, deplete, exhaust
scare, frighten, startle, spook, scare off | disturb, alarm
trigger, set off, trip | activate, sound, raise
use, employ, operate | activate, hit, trigger, engage, apply
change, replace, swap, swap out, exchange, renew | switch, switch out
measure, gauge | check, take, read, test
read, peruse | study, consult, look at, check, examine, review, go over
call, phone, ring up, telephone, summon | ring, page, contact, dial, send for
record, log, note, note down, write down, jot down | enter, write, write up
update | fill in, fill out, revise
disinfect, sanitize, sanitise, sterilize, sterilise | clean, wash
heat, warm, heat up, warm up, preheat
cool, chill, cool down, refrigerate
prune, trim, clip, mow, shear | cut, cut back, snip
seal, seal up | close, shut, plug, patch, close up
board, get on, get onto, get aboard, embark | enter, get in, get into, catch, climb aboard
disarm, defuse, neutralize | disable, deactivate
pitch, put up, set up | erect, assemble, raise
knock over, tip over, topple, overturn, knock down
sort, organize, organise, arrange, sort out, tidy, tidy up
restart, reboot, reset
connect, attach, hook up, plug in | link, couple
install, fit, mount | put in, put up
heal, treat, cure | patch up, bandage
print, print out, print off | make, produce, generate, create
"""
# Verbs that have no synonym here, listed so that none is taken for its neighbour or its opposite.
_LONE_VERBS = """
    sell, spend, trade, win, lose, feed, peel, dry, taste, smell, paint, kick, knock, receive, hide, follow, chase
    watch, count, weigh, spill, abandon, tame, ride, protect, guard, block, bury, melt, freeze
    sharpen, polish, wrap, tie, fold, shake, lick, pet, dim, orbit, hang, sit, wait, sing, dance, pretend, keep, cast
    look, listen, point, wave, search, shout, write, aim, obey, respect, spare, scramble, grate, mash, smelt
    bake, fry, roast, grill, boil, brew
"""


def _verb_key(phrase: str) -> tuple[str, ...]:
    return tuple(map(stem, phrase.split()))


SENSES = [
    (listed(sure), listed(loose))
    for sure, _, loose in (line.partition("|") for line in [*_SENSES.strip().splitlines(), *listed(_LONE_VERBS)])
]
SURE_SENSES: dict[tuple[str, ...], set[int]] = {}
LOOSE_SENSES: dict[tuple[str, ...], set[int]] = {}
for _sense, _verbs in enumerate(SENSES):
    for _table, _phrases in zip((SURE_SENSES, LOOSE_SENSES), _verbs, strict=True):
        for _phrase in _phrases:
            _table.setdefault(_verb_key(_phrase), set()).add(_sense)

VERBS = SURE_SENSES.keys() | LOOSE_SENSES.keys()
VERB_STEMS = frozenset(verb[0] for verb in VERBS)
_SPELLED_VERBS = {stem(word): word for sure, loose in SENSES for word in (verb.split()[0] for verb in sure + loose)}
# These leave the action to a noun: "take a nap", "give it a pull".
LIGHT_VERBS = frozenset(map(stem, word_set("get give have need want like let take make do go come run perform cause")))
# An event with one of these is also meant by any verb that it may stand for: "pull the lever" is "used the lever".
BROAD_VERBS = frozenset(map(_verb_key, listed("use, operate, move, trigger, set up, put up, get on, read, heat, seal")))
# With a direct object these move it: "move the box" is not "move to the box".
MOVING_VERBS = frozenset(map(_verb_key, listed("move, walk, run, drive, roll, park, race, rush, drop, swing, land")))


def means(verb: tuple[str, ...], *others: str) -> bool:
    """Whether `verb`, as stems, is a sure synonym of one of `others`."""
    return any(SURE_SENSES.get(verb, set()) & SURE_SENSES.get(_verb_key(other), set()) for other in others)


def may_mean(verb: tuple[str, ...], *others: str) -> bool:
    """Whether `verb`, as stems, is a sure or a loose synonym of one of `others`."""
    return means(verb, *others) or any(LOOSE_SENSES.get(verb, set()) & SURE_SENSES[_verb_key(o)] for o in others)
