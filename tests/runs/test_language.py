import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.config import EnvRecipe, load_config
from sb3_ext.config.environments import build_env
from sb3_ext.errors import InputError
from sb3_ext.language.learned.models import save_model
from sb3_ext.runs.run import Run
from sb3_ext.storage.imports import imports_through
from tests.language.toys import toy_model

ENV = "LanguageCorridor-v0"
SHAPING = "{model: m, instruction_from: mission, coef: lin_5, append_history: actions}"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(toy_model(), "m")


def config(language=SHAPING, env=ENV, **settings):
    ppo = "n_timesteps: 96, n_envs: 2, n_steps: 16, batch_size: 32, n_epochs: 1, gamma: 0.9, engine: torch"
    Path("ppo.yml").write_text(f"{env}: {{{ppo}, normalize: true,\n  language: {language}}}")
    return load_config("ppo", env, "ppo.yml", seed=0, verbose=0, **settings)


def test_a_run_is_shaped_in_training_and_judged_without_its_model(capsys):
    run = Run(config(eval_freq=48))
    assert unwrap_vec_wrapper(run.model.get_env(), sb3_ext.PotentialShaping).discount == 0.9
    result = run.train()
    assert {value for _, evaluation in result.evaluations for value in evaluation.returns} <= {0, 1}
    logged = json.loads((run.folder.path / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["shaping/true_return"] == pytest.approx(logged["rollout/ep_rew_mean"])
    assert logged["shaping/shaped_return"] != pytest.approx(logged["shaping/true_return"])

    shutil.rmtree("m")
    capsys.readouterr()
    assert main(["evaluate", str(run.folder.path), "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] in (0, 1)

    options = ["--agent", str(run.folder.path), "--episodes", "20", "--min-return", "1", "--out", "demos.jsonl"]
    assert main(["language", "demos", *options]) == 0
    demos = [json.loads(line) for line in Path("demos.jsonl").read_text().splitlines()]
    assert 0 < len(demos) < 20
    for demo in demos:
        assert demo["observations"][-1] == [3]
        assert np.diff(np.ravel(demo["observations"])).tolist() == [2 * action - 1 for action in demo["actions"]]


def test_reading_and_evaluating_a_stored_run_imports_none_of_its_paths():
    language = {"captioner": "theirs.caption", "instruction": "walk", "coef": {"type": "theirs.Schedule"}}
    imported = []
    with imports_through(imported.append):
        build_env(EnvRecipe.from_entry(ENV, {"language": language})).reset()
    assert not imported


class Crash(BaseCallback):
    def _on_step(self):
        if self.num_timesteps > 70:
            raise RuntimeError("crash")
        return True


@pytest.mark.parametrize("env", [ENV, "sb3_ext/MontezumaTask-v0"])
def test_a_shaped_run_resumes_bit_for_bit(env):
    language = SHAPING if env == ENV else "{model: m, instruction: walk left, actions: [0, 3, 0, 2, 1, 0, 2, 1]}"
    settings = config(language, env, eval_freq=-1, save_freq=32)
    (whole := Run(settings)).train()
    broken = Run(settings)
    with pytest.raises(RuntimeError, match="crash"):
        broken.train([Crash()])
    resumed = Run.resume(broken.folder.path)
    resumed.train()
    np.testing.assert_array_equal(
        resumed.model.policy.parameters_to_vector(), whole.model.policy.parameters_to_vector()
    )


@pytest.mark.parametrize(
    ("language", "message"),
    [
        ("{model: m, instructoin: go}", "Did you mean 'instruction'"),
        ("{model: m, instruction: ''}", "empty"),
        ("{instruction: walk}", r"events \(to follow a plan\), model"),
        ("{model: m, instruction: walk, coef: -1}", "coef"),
        ("{model: m, instruction: walk, append_history: true}", "actions"),
        ("{model: m, instruction: walk, append_history: observations}", "reads actions"),
        ("{model: gone, instruction: walk}", "not a language model"),
    ],
)
def test_mistakes_name_their_line(language, message):
    with pytest.raises(InputError, match=f"ppo.yml:2: .*{message}"):
        Run(config(language))
