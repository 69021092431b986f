"""What is settled before any Ray is started."""

import os

import pytest

from sb3_ext.errors import InputError
from sb3_ext.runs.execution import Pool
from sb3_ext.runs.execution.ray_cluster import ray_session
from tests.tuning.studies import paid

ray = pytest.importorskip("ray")


@pytest.mark.parametrize(
    ("executor", "given", "used"),
    [("ray", "cuda:1", "cuda:0"), ("ray", "cuda", "cuda"), ("ray", "cpu", "cpu"), ("process", "cuda:1", "cuda:1")],
)
def test_an_actor_uses_the_gpu_that_ray_gives_it(tmp_path, caplog, executor, given, used):
    assert Pool(paid(tmp_path, device=given), 2, executor).config.settings.device == used
    assert ("Ray chooses" in caplog.text) == (given != used)


@pytest.mark.parametrize(
    "name", ["ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ray._private.node.Node.start_api_server"]
)
def test_a_ray_that_cannot_be_kept_to_loopback_is_refused_by_name_and_not_started(monkeypatch, name):
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    before = dict(os.environ)
    with pytest.raises(InputError, match=f"Ray {ray.__version__}.*{name}.*--ray-address"), ray_session("local", 1):
        pass
    assert os.environ == before


def test_a_ray_that_lacks_a_keyword_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda address, num_cpus, include_dashboard, logging_level: None)
    with pytest.raises(InputError, match="_node_ip_address"), ray_session("local", 1):
        pass
