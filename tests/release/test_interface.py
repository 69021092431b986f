"""Programs and command lines written for 0.1.0 keep working. Anything may be added that they do not have to give."""

import inspect
import json
import os
from pkgutil import resolve_name

import gymnasium
import pytest

import sb3_ext
from tests.release import interface
from tests.release.scenarios import FIXTURES

RELEASED = json.loads((FIXTURES / "interface.json").read_text())
# Defaults that W&B's environment variables can set, so that a signature does not show them.
FROM_VARIABLES = {
    sb3_ext.Tracking: {"project", "entity", "group", "name", "job_type", "id"},
    sb3_ext.WandbCallback: {"folder"},
}


def assert_takes_the_same_calls(target, released):
    now = interface.arguments(target)
    old, new = (each["positional"] | each["keyword"] for each in (released, now))
    assert list(now["positional"])[: len(released["positional"])] == list(released["positional"]), target
    assert old.keys() <= new.keys() and set(released["variadic"]) <= set(now["variadic"]), target
    unseen = FROM_VARIABLES.get(target, ())
    defaults = {name: default for name, default in old.items() if default is not None and name not in unseen}
    assert {name: new[name] for name in defaults} == defaults, target
    assert [name for name, default in new.items() if default is None and name not in old] == [], target


def test_a_star_import_gives_every_export():
    exports = {path.removeprefix("sb3_ext:") for path in RELEASED["names"] if path.startswith("sb3_ext:")}
    assert len(exports) == 43 and exports <= set(sb3_ext.__all__)


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_name_keeps_its_arguments_bases_and_members(path):
    target, released = resolve_name(path), RELEASED["names"][path]
    assert_takes_the_same_calls(target, released["arguments"])
    for base in released.get("bases", []):
        assert issubclass(target, resolve_name(base))
    for name, arguments in released.get("methods", {}).items():
        assert_takes_the_same_calls(getattr(target, name), arguments)
    assert [name for name in released.get("properties", []) if not hasattr(target, name)] == []


def test_without_wandbs_variables_the_defaults_are_the_same(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    released, tracking = RELEASED["names"]["sb3_ext:Tracking"]["arguments"]["positional"], sb3_ext.Tracking()
    for name in FROM_VARIABLES[sb3_ext.Tracking]:
        assert repr(getattr(tracking, name)) == released[name]
    assert str(sb3_ext.WandbCallback()._folder) == "."


@pytest.mark.parametrize("path", RELEASED["stored classes"])
def test_a_class_that_pickles_name_is_found_there(path):
    assert inspect.isclass(resolve_name(path))


@pytest.mark.parametrize("env_id", RELEASED["envs"])
def test_an_env_keeps_its_id_and_arguments(env_id):
    assert_takes_the_same_calls(resolve_name(gymnasium.spec(env_id).entry_point), RELEASED["envs"][env_id])


@pytest.mark.parametrize("function", RELEASED["settings"])
def test_a_function_keeps_its_settings_and_their_defaults(function):
    assert RELEASED["settings"][function].items() <= interface.settings()[function].items()


@pytest.mark.parametrize("algo", RELEASED["algorithms"])
def test_an_algorithm_keeps_its_name(algo):
    assert issubclass(resolve_name(interface.ALGORITHMS[algo]), resolve_name(RELEASED["algorithms"][algo]))


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_a_preset_keeps_the_defaults_that_its_signature_does_not_show(preset):
    assert RELEASED["presets"][preset].items() <= interface.preset_options(preset).items()


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    flags, released = interface.commands()[command], RELEASED["commands"][command]
    by_spelling = {spelling: flag for name, flag in flags.items() for spelling in flag["spellings"] or [name]}
    for name, old in released.items():
        for spelling in old["spellings"] or [name]:
            new = by_spelling[spelling]
            assert new is by_spelling[name], f"{spelling} is no longer {name}"
            for fact in ("nargs", "const", "accumulates", "default"):
                assert new[fact] == old[fact], f"{name}: {fact}"
            assert new["choices"] is None or (old["choices"] and set(old["choices"]) <= set(new["choices"])), name
    was_required = [by_spelling[name] for name, old in released.items() if old["required"]]
    assert [name for name, flag in flags.items() if flag["required"] and flag not in was_required] == []
