import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from sb3_ext.config import EnvRecipe
from sb3_ext.config.environments import build_env
from sb3_ext.errors import OptionError


def needs_a_size(size):
    raise TypeError("not this size")


def broken():
    raise TypeError("a licence is required")


@pytest.mark.parametrize(
    ("make", "kwargs", "key", "ending"),
    [
        (needs_a_size, {}, "env_kwargs", "argument: 'size'"),
        (needs_a_size, {"size": 3}, "env_kwargs", "refuses them: not this size"),
        (broken, {}, "", "cannot be made: a licence is required"),
    ],
)
def test_env_kwargs_are_blamed_only_where_they_are_given_or_needed(monkeypatch, make, kwargs, key, ending):
    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", make))
    with pytest.raises(OptionError) as caught:
        build_env(EnvRecipe(env_id="Own-v0", env_kwargs=kwargs))
    assert caught.value.key == key and caught.value.reason.endswith(ending)
