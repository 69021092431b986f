"""What the actor-critic algorithms change in SB3's policies: normalised layers, and unchecked distributions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.distributions import Distribution

from sb3_ext.errors import OptionError


class BatchNormActor:
    """Batch-normalises an actor's input and hidden layers (Lillicrap et al., 2016), for any TD3 or SAC policy.

    It comes before the policy among a subclass's bases.
    """

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> BasePolicy:
        actor = super().make_actor(features_extractor)  # type: ignore[misc]
        name = "latent_pi" if hasattr(actor, "latent_pi") else "mu"  # SAC's hidden layers, or all of TD3's
        layers = getattr(actor, name, None)
        if not isinstance(layers, nn.Sequential):
            raise OptionError("batch_norm_actor", f"needs SB3's layers, which this policy's actor lacks in {name!r}")
        setattr(actor, name, _normalised(layers, actor.features_dim, len(actor.net_arch)).to(actor.device))
        return actor


@cache
def with_batch_norm_actor(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    """Subclass a policy so that its actor is batch-normalised."""
    return type(f"BatchNorm{policy_class.__name__}", (BatchNormActor, policy_class), {"__module__": __name__})


def _normalised(layers: nn.Sequential, n_features: int, n_hidden: int) -> nn.Sequential:
    hidden = [layer for layer in layers if isinstance(layer, nn.Linear)][:n_hidden]
    normalised = nn.Sequential(nn.BatchNorm1d(n_features))
    for layer in layers:
        normalised.append(layer)
        if isinstance(layer, nn.Linear) and layer in hidden:
            normalised.append(nn.BatchNorm1d(layer.out_features))
    return normalised


class LayerNormCritics:
    """Normalises each hidden layer of the critics before its activation (Ba et al., 2016), for any TD3 or SAC policy.

    It comes before the policy among a subclass's bases.
    """

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> ContinuousCritic:
        critic = super().make_critic(features_extractor)  # type: ignore[misc]
        for layers in getattr(critic, "q_networks", [None]):
            if not isinstance(layers, nn.Sequential):
                raise OptionError("layer_norm", "needs SB3's layers, which this policy's critic lacks in 'q_networks'")
            dense = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, nn.Linear)]
            for index, layer in reversed(dense[:-1]):
                layers.insert(index + 1, nn.LayerNorm(layer.out_features, device=layer.weight.device))
        return critic


@cache
def with_layer_norm_critics(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    """Subclass a policy so that its critics have LayerNorm."""
    return type(f"LayerNorm{policy_class.__name__}", (LayerNormCritics, policy_class), {"__module__": __name__})


@contextmanager
def unchecked_distributions() -> Iterator[None]:
    """Turn off torch's checks of each distribution's arguments, which wait for the device and cannot be traced."""
    checks = getattr(Distribution, "_validate_args", __debug__)  # private; the latter is its default
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checks)
