import pytest
import torch

from sb3_ext.engine.optimizing import Stepper
from sb3_ext.errors import NonFiniteError
from sb3_ext.learners.actor_critic import MeasuredSteps


def test_means_cover_the_steps_since_they_were_last_taken_with_whichever_optimizer():
    weight, steps = torch.tensor([4.0], requires_grad=True), MeasuredSteps()
    for rate in (0.25, 0.5):
        steps.step("actor", torch.optim.SGD([weight], rate), weight.square().sum())
    steps.note("ent_coef", torch.tensor([0.5]))
    assert weight.item() == 0
    assert steps.take_means() == {"actor_loss": (16 + 4) / 2, "actor_grad_norm": (8 + 4) / 2, "ent_coef": 0.5}
    assert steps.take_means() == {}


def test_a_gradient_that_a_gpu_skipped_is_reported_when_the_means_are_taken(monkeypatch):
    monkeypatch.setattr(Stepper, "step", lambda *_: torch.tensor(torch.inf))
    weight, steps = torch.ones(1, requires_grad=True), MeasuredSteps()
    steps.step("critic", torch.optim.Adam([weight]), weight.sum())
    with pytest.raises(NonFiniteError, match="the gradient of the critic loss is not finite"):
        steps.take_means()
