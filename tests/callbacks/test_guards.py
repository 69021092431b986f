import math

import pytest
import torch
from torch.distributions import Categorical, Normal

from sb3_ext.callbacks.guards import DivergenceGuard


@pytest.mark.parametrize(
    ("fail", "has_diverged"),
    [
        (lambda: Categorical(logits=torch.tensor([math.nan, 0.0]), validate_args=True), True),
        (lambda: Normal(0.0, 0.0, validate_args=True), True),
        (lambda: Normal(0.0, 1.0, validate_args=True).log_prob(torch.tensor(math.nan)), True),
        (lambda: Normal(torch.zeros(3), 1.0, validate_args=True).log_prob(torch.zeros(2)), False),
        (lambda: float("found invalid values"), False),
    ],
)
def test_a_distribution_that_torch_refuses_is_a_divergence_and_other_errors_are_not(fail, has_diverged):
    with pytest.raises(ValueError) as failure:
        fail()
    assert (DivergenceGuard().diagnose(failure.value) is not None) == has_diverged
