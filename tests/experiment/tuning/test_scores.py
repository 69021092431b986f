import pytest
from optuna.trial import TrialState, create_trial

from sb3_ext.experiment.aggregates import AGGREGATES
from sb3_ext.experiment.evaluation_results import Evaluation
from sb3_ext.experiment.tuning.sampling import propose
from sb3_ext.experiment.tuning.scores import run_score
from sb3_ext.experiment.tuning.settings import StudySettings
from sb3_ext.experiment.tuning.space_fitting import fit_space
from tests.experiment.tuning.studies import paid


def test_aggregates_by_hand():
    scores = [100, 1, 2, 3, 10, 4, -50, 6]
    assert {name: aggregate(scores) for name, aggregate in AGGREGATES.items()} == {
        "mean": 9.5,
        "median": 3.5,
        "iqm": 3.75,
    }


def test_objectives_by_hand():
    evaluations = [Evaluation([1.0]), Evaluation([8.0]), Evaluation([3.0])]
    final = Evaluation([2.0] * 4, successes=[True, False, False, False])
    scores = [run_score(objective, evaluations, final) for objective in ("last", "best", "average", "success")]
    assert scores == [2, 8, 4, 0.25]
    assert run_score("last", evaluations) == 3
    assert run_score("last", [], Evaluation([500.0], normalized_score=0.4)) == 0.4  # several tasks


def history(space, outcome_at):
    trials = []
    for index in range(20):
        params = {"env_kwargs.pay": (pay := index / 19)}
        point = {"params": params, "distributions": space.distributions(params)}
        if (value := outcome_at(pay)) is None:
            trials.append(create_trial(state=TrialState.FAIL, user_attrs={"outcome": "diverged"}, **point))
        else:
            trials.append(create_trial(value=value, **point))
    return trials


@pytest.mark.parametrize("sampler", ["tpe", "auto"])
def test_samplers_head_for_the_best_region(tmp_path, sampler):
    space = fit_space(paid(tmp_path))
    trials = history(space, lambda pay: -((pay - 0.7) ** 2))
    assert propose(space, StudySettings(sampler=sampler), trials)["env_kwargs.pay"] == pytest.approx(0.7, abs=0.15)


def test_the_sampler_keeps_away_from_where_trials_diverged(tmp_path):
    proposals = []
    for seed in range(12):
        space = fit_space(paid(tmp_path, seed=seed))
        trials = history(space, lambda pay: pay if pay < 0.55 else None)
        proposals.append(propose(space, StudySettings(), trials)["env_kwargs.pay"])
    assert len(set(proposals)) == 12
    assert max(proposals) < 0.65
