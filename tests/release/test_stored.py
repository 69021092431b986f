"""What users stored with 0.1.0 opens whole, and continues to the values that 0.1.0 reached."""

import json
import pickle
from pathlib import Path

import numpy as np
import optuna
import pytest
from safetensors.numpy import load_file
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.storage.pickles import read_pickle
from tests.release import scenarios
from tests.release.scenarios import BUDGET, FIXTURES, INTERRUPTED_AT, OFF_POLICY_RUNS, RUNS
from tests.release.state import buffer_state, logged, model_state, normalizer_state, study_state, training_state

pytestmark = pytest.mark.usefixtures("stored")

ROUNDING = 1e-3  # of an array's largest value, for whatever is computed here: another CPU rounds differently
MODEL = ("weights", "optimizers", "target rules", "log_ent_coef", "exploration_rate", "counters", "recent returns")
CLASSES = {"multihead": "MultiHeadDQN", "ensemble": "BootstrappedDQN", "sac": "SAC", "ppo": "PPO", "language": "PPO"}
READERS = {"pickle": lambda path: pickle.loads(Path(path).read_bytes()), "without trust": read_pickle}


def assert_as_released(state, name, parts=("",), tolerance=0.0):
    """`state` has each stored value whose key starts with one of `parts`. Counts are exact under any tolerance."""
    stored = load_file(FIXTURES / "expected" / f"{name}.safetensors")
    expected = {key: values for key, values in stored.items() if key.startswith(parts)}
    assert expected and not expected.keys() - state.keys()
    for key, values in expected.items():
        is_rounded = values.dtype.kind == "f" and not key.endswith(("/step", "/count"))
        margin = tolerance * np.abs(values).max(initial=0) if is_rounded else 0
        assert state[key].shape == values.shape, key
        np.testing.assert_allclose(state[key], values, rtol=0, atol=margin, err_msg=key)


class FirstState(BaseCallback):
    """Notes the state that a resumed run takes its first step from."""

    state = None

    def _on_rollout_start(self):
        self.state = self.state or training_state(self.model)

    def _on_step(self):
        return True


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_resumes_whole_and_ends_as_the_unbroken_one_did(name, caplog):
    run, first = sb3_ext.Run.resume(Path("runs", name)), FirstState()
    result = run.train([first])
    assert_as_released(first.state, f"{name}-interrupted")
    assert (result.status, result.timesteps) == ("finished", BUDGET) and not caplog.text
    assert_as_released(training_state(run.model) | logged(Path("runs", name)), f"{name}-finished", tolerance=ROUNDING)


def test_an_actor_critic_that_began_on_torch_stays_there_however_often_it_resumes():
    for n_timesteps in (BUDGET, BUDGET + 8):
        run = sb3_ext.Run.resume("runs/sac", n_timesteps=n_timesteps)
        assert run.train().timesteps == n_timesteps and run.model.active_engine == "torch"


def test_the_command_resumes_a_run_and_extends_it_from_the_checkpoint_that_it_then_wrote():
    assert main(["resume", "runs/ensemble"]) == 0
    assert_as_released(model_state(sb3_ext.load("runs/ensemble").model), "ensemble-finished", MODEL, ROUNDING)
    run, first = sb3_ext.Run.resume("runs/ensemble", n_timesteps=BUDGET + 8), FirstState()
    assert run.train([first]).timesteps == BUDGET + 8
    assert_as_released(first.state, "ensemble-finished", (*MODEL, "buffer"), ROUNDING)


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_model_opens_whole_and_plays_as_it_did(name):
    model = getattr(sb3_ext, CLASSES[name]).load(scenarios.final_model(name), device="cpu")
    assert_as_released(model_state(model), f"{name}-interrupted", MODEL)
    agent = sb3_ext.load(Path("runs", name), device="cpu")
    assert_as_released(model_state(agent.model), f"{name}-interrupted", MODEL)
    assert_as_released(scenarios.play(agent), f"{name}-played", tolerance=ROUNDING)


@pytest.mark.parametrize("name", ["multihead", "ppo"])
def test_saved_statistics_open_whole(name):
    (path,) = Path("runs", name).glob("*/vecnormalize.pkl")
    for normalizer in (READERS["pickle"](path), sb3_ext.load(Path("runs", name)).normalizer):
        assert isinstance(normalizer, sb3_ext.TaskNormalize) == (name == "multihead")
        assert_as_released(normalizer_state(normalizer), f"{name}-interrupted", ("normalizer",))


@pytest.mark.parametrize("name", RUNS)
def test_an_agent_loads_from_a_checkpoint(name):
    agent = sb3_ext.load(Path("runs", name, "checkpoints", f"step_{INTERRUPTED_AT:012d}.ckpt"), device="cpu")
    assert_as_released(model_state(agent.model), f"{name}-interrupted", ("weights",))
    assert_as_released(scenarios.play(agent), f"{name}-played", tolerance=ROUNDING)


@pytest.mark.parametrize("name", OFF_POLICY_RUNS)
def test_a_saved_replay_buffer_opens_whole(name):
    model = getattr(sb3_ext, CLASSES[name]).load(scenarios.final_model(name), device="cpu")
    model.load_replay_buffer(Path("runs", name, "replay_buffer.pkl"))
    assert_as_released(buffer_state(model.replay_buffer), f"{name}-interrupted", ("buffer",))


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_trains_on_from_a_saved_model_and_its_buffer(name):
    assert_as_released(scenarios.train_on_from_model(name), f"{name}-trained-on", tolerance=ROUNDING)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["shared_frames", "overlapping"])
def test_a_buffer_of_another_storage_opens_whole_and_takes_more(name, reader):
    buffer = READERS[reader](f"pickles/{name}.pkl")
    assert_as_released(buffer_state(buffer), name)
    assert_as_released(scenarios.refill_and_sample(buffer), f"{name}-sampled", tolerance=1e-6)


@pytest.mark.parametrize("reader", READERS)
def test_pickled_schedules_give_their_values(reader):
    schedules = READERS[reader]("pickles/schedules.pkl")
    assert_as_released(scenarios.schedule_values(schedules), "schedules", tolerance=1e-12)


def test_a_language_model_gives_the_same_rewards():
    assert_as_released(scenarios.shaped_rewards(), "language_model", tolerance=1e-5)


def test_a_study_keeps_its_trials_and_goes_on_to_the_same_winner():
    study = optuna.load_study(study_name="dqn-CartPole-v1", storage="sqlite:///studies/dqn-CartPole-v1/study.db")
    before = study.trials
    assert_as_released(study_state(before), "study", ("0/", "1/"))
    assert_as_released(scenarios.tune(n_trials=4), "study-extended", tolerance=1e-9)
    assert len(study.trials) == 4 and study.trials[:2] == before


@pytest.mark.parametrize(
    "source",
    [
        ["-conf", "studies/dqn-CartPole-v1/best.yml"],
        ["-conf", "study.yml", "--study-name", "dqn-CartPole-v1", "--trial-id", "{winner}"],
    ],
    ids=["best.yml", "trial-id"],
)
def test_a_studys_winner_trains_again_to_the_same_weights(source):
    winner = json.loads(Path("studies/dqn-CartPole-v1/study.json").read_text())["best"]["trial"]
    flags = ["--algo", "dqn", "--env", "CartPole-v1", "--seed", "0", "--device", "cpu", "--eval-freq", "-1", "-f", "."]
    assert main(["train", *flags, *(word.format(winner=winner) for word in source)]) == 0
    again, trial = map(sb3_ext.load, ["dqn/CartPole-v1_1", f"studies/dqn-CartPole-v1/trials/trial_{winner}"])
    expected = trial.model.policy.parameters_to_vector()
    assert again.model.policy.parameters_to_vector() == pytest.approx(expected, abs=ROUNDING)
