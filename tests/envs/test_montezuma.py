import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.env_checker import check_env

from sb3_ext.envs.montezuma import ACTIONS, FIRST_ROOM_TASKS, ROOM, MontezumaTask, X, Y, read_tasks
from sb3_ext.errors import InputError

PAPER_TASKS = Path(__file__).parents[3] / "shared/data/learn/tasks.jsonl"
SOLUTIONS = {
    "first-ladder": ["DOWN"] * 20,
    "down-and-left": ["DOWN"] * 14 + ["LEFT"] * 20,
    "right-and-up": ["RIGHT"] * 7 + ["UP"] * 20,
    "key": ["UP"] * 14 + ["LEFT"] * 2 + ["FIRE"] * 8,
    "first-key": [
        *(["RIGHTFIRE"] * 4 + ["UP"] * 8 + ["RIGHTFIRE"] * 4 + ["UP"] * 4 + ["DOWN"] * 8 + ["LEFT"] * 8),
        *(["LEFTFIRE"] * 4 + ["UP"] * 4 + ["LEFTFIRE"] * 4 + ["LEFT"] * 12 + ["UP"] * 12 + ["LEFTFIRE"] * 2),
    ],
}


def last_step(env, actions):
    env.reset(seed=0)
    steps = (env.step(ACTIONS.index(action)) for action in actions)
    return next(step[1:] for step in steps if step[2] or step[3])


@pytest.mark.parametrize("task", read_tasks())
def test_every_shipped_task_can_be_solved(task):
    env = gymnasium.make("sb3_ext/MontezumaTask-v0", task=task, repeat_action_probability=0)
    assert last_step(env, SOLUTIONS[task]) == (1, True, False, {"is_success": True})


def test_a_lost_life_terminates_and_waiting_truncates():
    env = MontezumaTask(max_steps=40)
    assert last_step(env, ["LEFT"] * 40) == (0, True, False, {"is_success": False})
    assert last_step(env, ["NOOP"] * 40) == (0, False, True, {"is_success": False})


@pytest.mark.parametrize(("obs_type", "shape"), [("ram", (130,)), ("rgb", (210, 160, 3)), ("grayscale", (210, 160, 1))])
def test_an_episode_replays_from_the_generator_and_the_actions(obs_type, shape):
    used, fresh = (MontezumaTask("down-and-left", obs_type=obs_type) for _ in range(2))
    check_env(used)
    fresh.reset(seed=5)
    fresh.np_random.bit_generator.state = used.np_random.bit_generator.state
    actions = np.random.default_rng(0).choice([2, 5], 30)
    first, second = ([env.reset()[0], *(env.step(action)[0] for action in actions)] for env in (used, fresh))
    assert first[0].shape == shape
    np.testing.assert_array_equal(first, second)


@pytest.mark.skipif(not PAPER_TASKS.exists(), reason="needs the LEARN data in ../shared/data/learn")
def test_the_papers_starts_are_where_the_file_says():
    for task in {task.checkpoint: task for task in read_tasks(PAPER_TASKS).values()}.values():
        observation, _ = MontezumaTask(int(task.task), PAPER_TASKS).reset(seed=0)
        assert np.rint(observation[[ROOM, X, Y]] * 255).tolist() == [task.start.room, task.start.x, task.start.y]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"goal": {"room": 1, "x": 300, "y": 0}}, ":2: goal.x"),
        ({"start_ram": [1, 2]}, ":2: start_ram"),
        ({"start": {"room": 4, "x": 1, "y": 1}}, ":2: .*needs 'start_ram'"),
        ({"task": "first-ladder"}, ":2: .*twice"),
        ({"format": 2}, ":2: task format 2"),
        ({}, "no task 'kye'"),
    ],
)
def test_bad_task_files(tmp_path, change, message):
    first, second, *_ = FIRST_ROOM_TASKS.read_text().splitlines()
    (path := tmp_path / "tasks.jsonl").write_text(f"{first}\n{json.dumps(json.loads(second) | change)}")
    with pytest.raises(InputError, match=message):
        MontezumaTask("kye", path)
