import gymnasium
import numpy as np
import pytest
from minigrid.core.world_object import Ball, Box, Door, Goal, Key, Lava
from minigrid.envs import EmptyEnv
from minigrid.utils.baby_ai_bot import BabyAIBot
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

from sb3_ext import InputError, InstructionReward, Plan, make_vec_env, read_instruction
from sb3_ext.language.minigrid import OneHotView

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, WAIT = range(7)


class Room(EmptyEnv):
    """The agent is at (3, 3) and faces east."""

    def __init__(self, things, carrying=None, **kwargs):
        super().__init__(size=8, agent_start_pos=(3, 3), **kwargs)
        self.things, self.first_carried = things, carrying

    def reset(self, **kwargs):
        super().reset(**kwargs)
        for (x, y), thing in self.things.items():
            self.put_obj(thing, x, y)
        self.carrying = self.first_carried
        return self.gen_obs(), {}


def room(things, carrying=None, plan="reach the goal", wrapper=None):
    venv = make_vec_env(lambda: Room(things, carrying), wrapper_class=wrapper)
    return InstructionReward(venv, plan, events="minigrid")


def both(verb, colour, kind):
    return {f"{verb} the {kind}", f"{verb} the {colour} {kind}"}


PUT = {f"put the {a} next to the {b}" for a in ("ball", "red ball") for b in ("key", "grey key")}


@pytest.mark.parametrize("wrapper", [None, ImgObsWrapper, OneHotView])
@pytest.mark.parametrize(
    ("ahead", "carrying", "action", "expected"),
    [
        (lambda: Key("red"), None, PICK_UP, both("picked up", "red", "key")),
        (lambda: Key("red"), Ball("blue"), PICK_UP, set()),
        (lambda: Ball("red"), Key("blue"), DROP, set()),
        (lambda: Door("blue"), None, TOGGLE, both("opened", "blue", "door")),
        (lambda: Door("blue", is_open=True), None, TOGGLE, both("closed", "blue", "door")),
        (lambda: Door("blue", is_locked=True), Key("red"), TOGGLE, set()),
        (
            lambda: Door("blue", is_locked=True),
            Key("blue"),
            TOGGLE,
            both("opened", "blue", "door") | both("unlocked", "blue", "door"),
        ),
        (lambda: Box("grey", Key("red")), None, TOGGLE, both("opened", "grey", "box")),
        (Goal, None, FORWARD, {"reached the goal"}),
        (Lava, None, FORWARD, {"stepped on lava"}),
        (Lava, None, LEFT, set()),
    ],
)
def test_what_is_done_to_the_cell_ahead(ahead, carrying, action, expected, wrapper):
    venv = room({(4, 3): ahead()}, carrying, wrapper=wrapper)
    venv.reset()
    assert list(venv.step(np.array([action]))[3][0].get("instruction_events", [])) == sorted(expected)


@pytest.mark.parametrize(
    ("place", "action", "expected"),
    [
        *((place, DROP, both("dropped", "red", "ball") | PUT) for place in [(4, 2), (4, 4), (5, 3)]),
        ((5, 4), DROP, both("dropped", "red", "ball")),
        ((5, 3), FORWARD, both("went to", "grey", "key")),
        ((3, 2), LEFT, both("went to", "grey", "key")),
        ((3, 2), RIGHT, set()),
    ],
)
def test_going_to_and_putting_next_to(place, action, expected):
    venv = room({place: Key("grey")}, Ball("red"))
    venv.reset()
    assert list(venv.step(np.array([action]))[3][0].get("instruction_events", [])) == sorted(expected)


def test_a_block_marks_what_is_to_be_moved_and_once_that_is_carried_where_it_goes():
    things = {(4, 3): Ball("red"), (4, 4): Ball("blue"), (5, 2): Key("grey")}
    venv = room(things, plan=Plan(["put the red ball next to the grey key"], avoid="picked up the blue ball"))

    def marks(observations):
        blocks = observations[0, 490:-5].reshape(3, 62)
        return [np.argwhere(block[:49].reshape(7, 7)).tolist() for block in blocks]

    assert marks(venv.reset()) == [[[3, 5]], [], [[4, 5]]]
    assert marks(venv.step(np.array([PICK_UP]))[0]) == [[[2, 4]], [], [[4, 5]]]


def test_the_view_has_kinds_the_doors_that_the_key_fits_and_the_direction():
    venv = room({(4, 2): Door("red", is_locked=True), (4, 4): Door("blue", is_locked=True)}, Key("red"))
    (shown,) = venv.reset()
    view = shown[:490].reshape(7, 7, 10)
    assert [view[cell].nonzero()[0].tolist() for cell in [(2, 5), (4, 5), (3, 5), (3, 6)]] == [[2, 9], [2], [], [3]]
    assert shown[-5:-1].tolist() == [0, 0, 0, 1]
    assert venv.step(np.array([RIGHT]))[0][0, -5:-1].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(("first", "passed"), [("opened the door", 1), ("unlocked the door", 2)])
def test_one_deed_passes_one_stage_however_it_is_described(first, passed):
    venv = room({(4, 3): Door("red", is_locked=True)}, Key("red"), Plan([first, "opened the red door"]))
    venv.reset()
    assert venv.step(np.array([TOGGLE]))[3][0]["instruction_stage"] == passed


@pytest.mark.parametrize(
    ("wanted", "forbidden"),
    [
        ("picked up the red key", "picked up the key"),
        ("unlocked the red door", "opened the door"),
        ("put the red ball next to the box", "dropped the ball"),
        ("put the ball next to the red box", "put the ball next to the box"),
    ],
)
def test_a_plan_may_forbid_a_case_of_what_it_asks_for_but_not_the_whole(wanted, forbidden):
    assert room({}, plan=Plan([forbidden], avoid=wanted)).plan.avoid == [wanted]
    with pytest.raises(InputError, match=f"cannot happen without the forbidden '{forbidden}'"):
        room({}, plan=Plan([wanted], avoid=forbidden))


def test_a_view_of_the_whole_grid_is_refused():
    venv = make_vec_env("MiniGrid-DoorKey-5x5-v0", wrapper_class=FullyObsWrapper)
    with pytest.raises(InputError, match="leave out FullyObsWrapper"):
        InstructionReward(venv, "pick up the key", events="minigrid").reset()


def test_a_thing_is_picked_up_before_it_is_put():
    expected = Plan(["picked up the red ball", "put the red ball next to the blue key"])
    assert read_instruction("put the red ball next to the blue key", "minigrid") == expected
    assert read_instruction("pick up the red ball, then put it next to the blue key", "minigrid") == expected


@pytest.mark.parametrize("level", ["PutNextLocal", "GoToLocal", "PickupDist", "OpenDoorColor"])
def test_a_babyai_mission_is_complete_when_the_level_says_so(level):
    venv = InstructionReward(make_vec_env(f"BabyAI-{level}-v0", seed=1), events="minigrid", instruction_from="mission")
    venv.reset()
    for _ in range(5):
        bot, done, stages = BabyAIBot(venv.unwrapped.envs[0]), False, [0]
        while not done:
            _, _, (done,), (info,) = venv.step(np.array([bot.replan()]))
            stages.append(info["instruction_stage"])
        assert info["episode"]["r"] > 0
        assert stages[-2] < stages[-1] == info["instruction_outcome"]["n_stages"] or len(stages) == 2


NOOP, FIRE, UP, EAST, WEST, DOWN, JUMP_EAST, JUMP_WEST = range(8)


def montezuma_events(task, moves):
    kwargs = {"task": task, "repeat_action_probability": 0}
    venv = InstructionReward(
        make_vec_env("sb3_ext/MontezumaTask-v0", env_kwargs=kwargs), "open a door", events="montezuma"
    )
    venv.reset()
    steps = (venv.step(np.array([action])) for action, times in moves for _ in range(times))
    return [event for *_, (info,) in steps for event in sorted(info.get("instruction_events", ()))]


def test_montezumas_landmarks_items_and_deaths():
    to_the_rope = [(DOWN, 13), (EAST, 4), (JUMP_EAST, 7), (NOOP, 2), (JUMP_EAST, 7)]
    assert montezuma_events("first-key", [*to_the_rope, (NOOP, 1), (JUMP_EAST, 8), (EAST, 1)])[:3] == [
        "climbed down the middle ladder",
        "jumped onto the rope",
        "reached the right ledge",
    ]
    assert montezuma_events("first-key", [*to_the_rope, (DOWN, 12)])[2:] == ["lost a life"]
    assert montezuma_events("down-and-left", [(DOWN, 14)]) == ["climbed down the right ladder"]
    assert montezuma_events("key", [(UP, 13), (WEST, 2), (FIRE, 1)]) == [
        "climbed up the left ladder",
        "picked up the key",
        "scored points",
    ]


def test_montezumas_events_are_read_from_ales_own_ram_too():
    def make():
        return gymnasium.make("ale_py:ALE/MontezumaRevenge-v5", obs_type="ram", repeat_action_probability=0)

    venv = InstructionReward(make_vec_env(make, seed=0), "climb down the middle ladder", events="montezuma")
    venv.reset()
    assert [venv.step(np.array([DOWN]))[3][0]["instruction_stage"] for _ in range(20)][::19] == [0, 1]
