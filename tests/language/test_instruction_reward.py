import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ext
from sb3_ext import InputError, InstructionLogger, InstructionReward, Plan, make_vec_env, read_instruction
from sb3_ext.language import events
from tests.language.dungeon import EVENTS, LEFT, RIGHT, USE

SENTENCE = "pick up the key, then open the door, and avoid the lava"
SOLUTION = [LEFT, LEFT, USE, RIGHT, RIGHT, RIGHT, RIGHT, USE]
LETTERS = ["alpha", "beta", "gamma"]


class Bells(gymnasium.Env):
    """Each of the first three bits of an action makes an event happen. The fourth ends the episode."""

    action_space = spaces.Discrete(16)

    def __init__(self, space=None, missions=(), limit=1000):
        self.observation_space = space or spaces.Box(0, 1, (1,))
        self.missions, self.limit, self.mission = list(missions), limit, None

    def reset(self, *, seed=None, options=None):
        self.steps, self.mission = 0, self.missions.pop(0) if self.missions else self.mission
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        info = {"events": [event for bit, event in enumerate(LETTERS) if action >> bit & 1]}
        return self.observation_space.sample(), 0.0, action >= 8, self.steps == self.limit, info


def bells(instruction, env_kwargs=None, **settings):
    return InstructionReward(make_vec_env(Bells, env_kwargs=env_kwargs), instruction, events=LETTERS, **settings)


def dungeon(n_envs=1, **settings):
    return InstructionReward(make_vec_env("Dungeon-v0", n_envs), SENTENCE, events=EVENTS, **settings)


def play(venv, actions):
    steps = [venv.step(np.array([action])) for action in actions]
    return [rewards.item() for _, rewards, _, _ in steps], [infos[0] for *_, infos in steps]


def test_the_potential_is_worked_by_hand():
    venv = dungeon(coef=0.5, gamma=0.9, penalty=2)
    venv.reset()
    rewards, infos = play(venv, [USE, *SOLUTION])
    assert rewards == pytest.approx([-2, 0, 0, 0.45, -0.05, -0.05, -0.05, -0.05, 1 - 0.5])
    assert [info["instruction_reward"] for info in infos] == pytest.approx([*rewards[:-1], -0.5])
    assert [info["instruction_stage"] for info in infos] == [0, 0, 0, 1, 1, 1, 1, 1, 2]
    assert infos[3]["instruction_events"] == ["picked up the key"]
    outcome = {"stages_passed": 2, "n_stages": 2, "violations": 1, "paid": pytest.approx(-2.25)}
    assert infos[-1]["instruction_outcome"] == outcome
    assert infos[-1]["episode"]["r"] == 1


def test_paying_once_shares_a_stage_among_its_events_and_ignores_those_out_of_turn():
    venv = bells(Plan([["alpha", "alpha", "beta"], "gamma"]), payment="once", coef=0.3)
    venv.reset()
    assert play(venv, [4, 1, 2, 2, 1, 1, 4, 4, 8])[0] == pytest.approx([0, 0.1, 0.1, 0, 0.1, 0, 0.3, 0, 0])


def test_one_step_passes_two_stages_only_with_two_events():
    venv = bells(Plan(["alpha", "beta", "beta"]))
    venv.reset()
    assert [info["instruction_stage"] for info in play(venv, [3, 0, 2])[1]] == [2, 2, 3]


def test_a_truncated_episode_keeps_its_potential_and_shows_its_last_stage():
    venv = bells(Plan(["alpha"]), {"limit": 2}, coef=1, gamma=0.9)
    venv.reset()
    rewards, infos = play(venv, [0, 1, 0])
    assert rewards == pytest.approx([0, 0.9, 0])
    assert infos[1]["terminal_observation"][[1, 3, 4]].tolist() == [0, 1, 1]


plans = st.lists(st.lists(st.sampled_from(LETTERS), min_size=1, max_size=3), min_size=1, max_size=4).map(Plan)
episodes = st.lists(st.integers(0, 7), max_size=30)


@given(plans, episodes, st.integers(8, 15), st.floats(0.5, 1))
def test_by_default_every_way_to_an_end_earns_the_same_nothing(plan, actions, last, gamma):
    venv = bells(plan, gamma=gamma)
    for _ in range(2):
        venv.reset()
        rewards, _ = play(venv, [*actions, last])
        assert rewards @ gamma ** np.arange(len(rewards)) == pytest.approx(0, abs=1e-5)


@given(plans, episodes, st.sampled_from(["potential", "once"]))
def test_no_loop_of_actions_farms_reward(plan, loop, payment):
    venv = bells(plan, payment=payment, coef=1)
    venv.reset()
    laps = [sum(play(venv, loop)[0]) for _ in range(sum(map(len, plan.stages)) + 1)]
    assert np.cumsum(laps).max() <= len(plan.stages) + 1e-5
    assert laps[-1] <= 0


def test_each_stage_has_a_block_of_its_own():
    venv = dungeon()
    assert venv.reset().tolist() == [[0, 0, 0, 1] + [0] * 9]
    play(venv, [LEFT, LEFT])
    assert venv.step(np.array([USE]))[0].tolist() == [[0] * 4 + [-1, 1, 0, 1] + [0] * 4 + [1]]


PICTURE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=2),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
        spaces.Box(-1, 1, (2, 2), np.float64),
        spaces.Dict({"cell": spaces.Discrete(3), "speed": spaces.Box(0, 1, (2,))}),
        PICTURE,
        spaces.Dict({"camera": PICTURE, "speed": spaces.Box(0, 1, (2,))}),
    ],
    ids=str,
)
def test_any_observation_is_shown_and_without_a_picture_runs_fused(space):
    venv = bells(Plan(["alpha", "beta"]), {"space": space})
    venv.reset()
    assert venv.observation_space.contains(play(venv, [9])[1][0]["terminal_observation"])
    has_picture = isinstance(venv.observation_space, spaces.Dict)
    policy = "MultiInputPolicy" if has_picture else "MlpPolicy"
    model = sb3_ext.PPO(policy, venv, n_steps=8, batch_size=8, n_epochs=1, device="cpu").learn(8)
    assert model.active_engine == ("torch" if "255" in str(space) else "fused")


@pytest.mark.parametrize("seed", [2, 3])  # their untrained critics slope away from the key
def test_plain_ppo_follows_a_sentence_where_it_finds_nothing_alone(seed):
    def successes(venv):
        model = sb3_ext.PPO("MlpPolicy", venv, n_steps=256, seed=seed, device="cpu").learn(24_000)
        return np.mean([episode["r"] for episode in model.ep_info_buffer])

    def long_dungeon():
        return make_vec_env("Dungeon-v0", 4, env_kwargs={"reach": 5, "max_episode_steps": 22})

    assert successes(InstructionReward(long_dungeon(), "pick up the key, then open the door", events=EVENTS)) > 0.8
    assert successes(long_dungeon()) < 0.1


def test_each_episode_follows_its_own_mission():
    missions = ["alpha, then beta", Plan(["gamma"], avoid="alpha"), "ring the bell or not"]
    venv = bells(None, {"missions": missions}, instruction_from="mission", payment="once", coef=1, penalty=3)
    assert venv.reset()[0, 1:8:2].tolist() == [1, 0, 0, 0]
    assert play(venv, [4, 1])[0] == [0, 1]
    observation = venv.step(np.array([8]))[0][0]
    assert observation[1:8:2].tolist() == [0, 0, 1, 0]
    assert observation[-3:].tolist() == [1, 0, 0]
    assert play(venv, [2, 1, 4])[0] == [0, -3, 1]
    with pytest.raises(InputError, match="the env's mission, 'ring the bell or not'"):
        play(venv, [8])


def test_an_evaluation_env_shows_the_same_and_pays_nothing():
    paying, silent = dungeon(), dungeon(enabled=False)
    np.testing.assert_equal(paying.reset(), silent.reset())
    for step, action in enumerate([USE, *SOLUTION], 1):
        observations, rewards, _, _ = silent.step(np.array([action]))
        np.testing.assert_equal(observations, paying.step(np.array([action]))[0])
        assert rewards.item() == (step == 9)


def test_the_logs_have_the_share_of_episodes_that_pass_each_stage():
    venv = dungeon(payment="once", penalty=1)
    model = sb3_ext.PPO("MlpPolicy", venv, device="cpu")
    model.set_logger(Logger(None, []))
    venv.reset()
    play(venv, [*SOLUTION, USE, LEFT, LEFT, *[USE] * 27, *[LEFT] * 60])
    (callback := InstructionLogger()).init_callback(model)
    callback.on_rollout_end()
    expected = {"stage_1": 0.5, "stage_2": 0.25, "completed": 0.25, "paid": -0.1, "violations": 0.25}
    assert model.logger.name_to_value == pytest.approx({f"instruction/{key}": value for key, value in expected.items()})


@pytest.mark.parametrize("steps", [3, 12])
def test_a_key_that_the_env_never_gives_is_reported_once(monkeypatch, steps):
    monkeypatch.setattr(events, "PATIENCE", 5)
    monkeypatch.setattr(events, "MIN_STEPS", 2)
    venv = InstructionReward(make_vec_env("Dungeon-v0"), "pick up the key", events={"picked up the key": "gotkey"})
    venv.reset()
    with warnings.catch_warnings(record=True, action="always") as caught:
        play(venv, [LEFT] * steps)
        venv.close()
    assert [str(each.message) for each in caught] == [
        f"events: the env's info has had no 'gotkey' in {min(steps, 5)} steps. Did you mean 'got_key'?"
    ]


def test_a_plan_prints_as_a_list_and_survives_as_plain_data():
    plan = Plan([["rang the bell", "took a coin", "took a coin"], "left"], avoid="fell")
    assert str(plan) == "1. rang the bell and took a coin (2 times)\n2. left\nAvoid: fell"
    assert Plan.from_dict(plan.to_dict()) == plan
    assert read_instruction(SENTENCE, EVENTS) == Plan(["picked up the key", "opened the door"], ["stepped on lava"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bells(Plan(["alfa"])), "'alfa', which is no event. Did you mean 'alpha'"),
        (lambda: bells({"stage": ["alpha"]}), "Did you mean 'stages'"),
        (lambda: bells(["alpha"]), "a sentence or a plan"),
        (lambda: bells(None), "either instruction or instruction_from"),
        (lambda: bells(None, instruction_from="task"), "no attribute 'task'"),
        (lambda: bells("alpha", coef=-1), "coef: should be greater"),
        (lambda: bells("alpha", payment="always"), "payment: should be 'potential' or 'once'"),
        (lambda: Plan(["alpha"], ["alpha"]), "both asks for and forbids"),
        (lambda: Plan([[]]), "each stage needs an event"),
        (lambda: Plan(["alpha"] * 33), "the limit is 32"),
        (lambda: read_instruction("go", "minigird"), "Did you mean 'minigrid'"),
        (lambda: read_instruction("go", ["Went.", "went"]), "the same words"),
        (lambda: read_instruction("go", {"went": 3}), "a key of info or a function"),
        (lambda: InstructionReward(VecNormalize(make_vec_env(Bells)), "alpha", events=LETTERS), "inside VecNormalize"),
        (lambda: InstructionReward(VecFrameStack(make_vec_env(Bells), 2), "alpha", events=LETTERS), "frames outside"),
        (lambda: InstructionReward(make_vec_env(Bells), "pick up the key", events="minigrid"), "MiniGrid's partial"),
        (lambda: InstructionReward(make_vec_env(Bells), "pick up the key", events="montezuma"), "obs_type='ram'"),
    ],
)
def test_bad_input_is_refused_by_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_an_events_function_that_raises_is_named():
    venv = InstructionReward(make_vec_env("Dungeon-v0"), Plan(["won"]), events={"won": lambda obs: True})
    venv.reset()
    with pytest.raises(InputError, match=r"the test for 'won', called with \(obs, action, next_obs, info\)"):
        play(venv, [LEFT])
