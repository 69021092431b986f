import pytest
import torch
from torch import tensor

from sb3_ext.rules.losses import critic_loss, ent_coef_loss, smoothed_actions, soft_value, td_errors


def test_smoothing_clips_the_noise_and_then_the_action():
    torch.manual_seed(0)
    smoothed = smoothed_actions(tensor([0.0, 0.75]).expand(1000, 2), deviation=1.0, limit=0.5)
    assert smoothed.amin(dim=0).tolist() == [-0.5, 0.25]
    assert smoothed.amax(dim=0).tolist() == [0.5, 1.0]


def test_the_soft_value_is_the_lowest_critic_plus_weighted_entropy():
    assert soft_value(tensor([[1.0, 3.0], [5.0, 4.0]]), tensor([-2.0, 1.0]), tensor(0.5)).tolist() == [2.0, 3.5]


def test_errors_of_each_critic():
    errors = td_errors(tensor([[1.0, 3.0], [5.0, 4.0]]), tensor([1.0, 2.0]), tensor([0.5, 0.0]), tensor([2.0, 9.0]))
    assert errors.tolist() == [[-1.0, 1.0], [3.0, 2.0]]


def test_the_critic_loss_sums_critics_and_weights_transitions():
    errors = tensor([[-1.0, 1.0], [3.0, 2.0]])
    assert critic_loss(errors).item() == (1 + 9) / 2 + (1 + 4) / 2
    assert critic_loss(errors, weights=tensor([1.0, 0.5])).item() == (2 + 13 * 0.5) / 2


def test_too_little_entropy_raises_the_coefficient_and_leaves_the_policy_alone():
    log_ent_coef, log_probabilities = torch.zeros(1, requires_grad=True), tensor([2.0, 4.0], requires_grad=True)
    ent_coef_loss(log_ent_coef, log_probabilities, target_entropy=-1.0).backward()
    assert log_ent_coef.grad.item() == pytest.approx(-2.0)
    assert log_probabilities.grad is None
