"""What is done alike under the release, to make the fixtures, and under today's code, to test them.

Every path is relative to the working folder, which holds the fixtures.
"""

from pathlib import Path

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext
from sb3_ext.rules.schedules import Clocks
from tests.release.state import flattened, normalizer_state, study_state, training_state

FIXTURES = Path(__file__).parent / "0.1.0"
RUNS = ("multihead", "ensemble", "sac", "ppo", "language")
OFF_POLICY_RUNS = RUNS[:3]
BUDGET, INTERRUPTED_AT = 192, 128
QUIET = {"verbose": 0, "device": "cpu", "eval_episodes": 1}


def final_model(name):
    return next(path for path in Path("runs", name).glob("*.zip") if not path.name.endswith("_model.zip"))


def play(agent):
    """The agent's actions and observations over 12 steps of its own env, and the statistics that it normalises by."""
    env, steps = agent.make_env(seed=1), []
    observations = env.reset()
    for _ in range(12):
        actions, _ = agent.predict(observations, deterministic=True)
        steps.append((observations, actions))
        observations = env.step(actions)[0]
    env.close()
    state = flattened(dict(zip(("observations", "actions"), map(np.stack, zip(*steps, strict=True)), strict=True)))
    return state | (normalizer_state(agent.normalizer) if agent.normalizer else {})


def train_on_from_model(name):
    """`train -i`: a new run takes over a stored model, its statistics and its `replay_buffer.pkl`.

    It is told to warm up at random and to restart its averaged network, as 0.1.0 did unasked.
    """
    agent = sb3_ext.load(Path("runs", name))
    entry = next(Path("runs", name).glob("*/config.yml"))
    settings = QUIET | {"seed": 1, "eval_freq": -1, "trained_agent": str(final_model(name))}
    overrides = {"n_timesteps": 48} | ({"exploration_initial_eps": 1.0} if name == "multihead" else {})
    run = sb3_ext.Run(sb3_ext.load_config(agent.algo, agent.env_id, str(entry), overrides, **settings))
    if name in OFF_POLICY_RUNS:
        run.model.warm_up_with_policy = False
        run.model.set_parameters(run.model.get_parameters() | {"target_networks": {}})
    run.train()
    return training_state(run.model)


def shaped_rewards():
    rewards = {}
    for side in ("left", "right"):
        env = make_vec_env("CartPole-v1", seed=0)
        env = sb3_ext.LanguageReward(env, "language_model", f"push to the {side}", coef=1, actions=["LEFT", "RIGHT"])
        env.reset()
        rewards[side] = np.concatenate([env.step(np.array([action]))[1] for action in (0, 0, 1, 0, 1, 1, 1, 1)])
    return rewards


def tune(n_trials):
    config = sb3_ext.load_config("dqn", "CartPole-v1", "study.yml", seed=0, log_folder=".", **QUIET)
    result = sb3_ext.tune(config, n_trials=n_trials, n_evaluations=2, finalists=1, fresh_seeds=1, plots=False)
    winner = result.finalists[0]
    return study_state(result.trials) | flattened({"winner": winner.trial.number, "fresh score": winner.fresh_score})


def add_transitions(buffer, steps):
    """Stacks of two frames that slide, in episodes of five steps. The numbers depend on the step alone."""

    def observation(step):
        frames = (np.arange(16).reshape(4, 4) + 7 * np.arange(step, step + 2)[:, None, None]).astype(np.uint8)
        parts = {"frames": frames[None], "vector": np.float32([[step, -step]])}
        return parts if isinstance(buffer.observations, dict) else parts["vector"]

    for step in steps:
        outcome = np.array([step % 2]), np.float32([step / 4]), np.array([step % 5 == 4]), [{}]
        buffer.add(observation(step), observation(step + 1), *outcome)


def refill_and_sample(buffer):
    """Write past the buffer's end, and sample from old and new transitions."""
    add_transitions(buffer, range(9, 15))
    np.random.seed(0)
    return flattened(buffer.sample(16)._asdict())


def schedule_values(schedules):
    clocks = [Clocks(env_steps=steps, progress=steps / 100) for steps in (0, 15, 40, 100)]
    return flattened({name: [float(schedule(at)) for at in clocks] for name, schedule in schedules.items()})
