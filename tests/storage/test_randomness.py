import pytest
import torch

from sb3_ext.storage.snapshots import open_snapshot, write_snapshot
from sb3_ext.storage.state import global_random_state, set_global_random_state


@pytest.fixture
def mps_generator(monkeypatch):
    """A generator on the CPU, in the place of Apple's."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    return generator


def test_the_mps_generator_goes_on_from_a_checkpoint(mps_generator, tmp_path):
    write_snapshot(tmp_path / "state", {"random": global_random_state()})
    drawn = torch.rand(3, generator=mps_generator)
    with open_snapshot(tmp_path / "state") as snapshot:
        set_global_random_state(snapshot.read("random"))
    assert torch.equal(torch.rand(3, generator=mps_generator), drawn)


def test_a_state_without_it_restores_the_others(mps_generator):
    state = {name: part for name, part in global_random_state().items() if name != "mps"}
    drawn = torch.rand(3)
    set_global_random_state(state)
    assert torch.equal(torch.rand(3), drawn)
