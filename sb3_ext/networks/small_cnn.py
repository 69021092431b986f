"""A features extractor for grids that are too small for the Nature CNN."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_ext.errors import OptionError
from sb3_ext.rules.validation import Count, validated

SMALLEST_NATURE_SIDE = 36
_KERNEL = 3
_KEY = "policy_kwargs.features_extractor"


class SmallCNN(BaseFeaturesExtractor):
    """3x3 convolutions without stride, then a dense layer. The defaults are MinAtar's network (Young and Tian, 2019).

    :param channels: the outputs of each convolution
    :param channels_first: where the observation's channels are, if its shape does not tell
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 128,
        channels: Sequence[int] = (16,),
        channels_first: bool | None = None,
    ) -> None:
        if not _is_grid(observation_space):
            raise OptionError(f"{_KEY}_class", f"SmallCNN needs a Box with three axes, not {observation_space}")
        super().__init__(observation_space, validated(f"{_KEY}_kwargs.features_dim", Count, features_dim))
        shape = observation_space.shape or ()
        given = validated(f"{_KEY}_kwargs.channels_first", bool | None, channels_first)
        self.channels_first = has_channels_first(shape) if given is None else given
        depth, height, width = shape if self.channels_first else (shape[2], *shape[:2])
        layers: list[nn.Module] = []
        for outputs in validated(f"{_KEY}_kwargs.channels", list[Count], channels):
            kernel = min(_KERNEL, height), min(_KERNEL, width)
            layers += [nn.Conv2d(depth, outputs, kernel), nn.ReLU()]
            depth, height, width = outputs, height - kernel[0] + 1, width - kernel[1] + 1
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(depth * height * width, self.features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(observations if self.channels_first else observations.permute(0, 3, 1, 2)))


def fitted_to_grid(policy_kwargs: Mapping[str, Any], space: spaces.Space) -> dict[str, Any]:
    """Put SmallCNN into a `CnnPolicy`'s arguments where the observations are too small for the Nature CNN."""
    shape = space.shape or ()
    is_small = _is_grid(space) and min(shape[1:] if has_channels_first(shape) else shape[:2]) < SMALLEST_NATURE_SIDE
    if is_small and policy_kwargs.get("features_extractor_class", SmallCNN) is SmallCNN:
        return {"features_extractor_class": SmallCNN, "net_arch": [], **policy_kwargs}
    return dict(policy_kwargs)


def _is_grid(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Guess where a grid's channels are. There may be many, so two equal sides say more than the smallest axis."""
    first, middle, last = shape
    return first != middle and (middle == last or first < last)
