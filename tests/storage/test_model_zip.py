import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from sb3_ext.errors import InputError
from sb3_ext.storage.files import LIMIT_VARIABLE
from sb3_ext.storage.model_zip import read_model


def tensors(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def archive(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as opened:
        for name, contents in members.items():
            opened.writestr(name, contents)
    return file.getvalue()


WHOLE = {"data": '{"gamma": 0.5}', "policy.pth": tensors({"weight": torch.ones(2)})}


def read(tmp_path, contents):
    (tmp_path / "model.zip").write_bytes(contents)
    return read_model(tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not a zip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (archive(WHOLE)[:-30], "damaged"),
        (archive(WHOLE, zipfile.ZIP_STORED).replace(b"0.5", b"0.6"), "CRC"),
        (archive(WHOLE, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (archive({"notes.txt": ""}), "not a Stable-Baselines3 model"),
        (archive({"data": "{}", "parameter_list": ""}), "TensorFlow"),
        (archive(WHOLE | {"data": "[1]"}), "not a JSON object"),
        (archive(WHOLE | {"data": '{"seed": {":serialized:": "AAAA"}}'}), "seed is damaged"),
        (archive(WHOLE | {"policy.pth": "text"}), "policy.pth"),
        (archive(WHOLE | {"policy.pth": tensors([1])}), "not a state dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_refused_by_name(tmp_path, contents, cause):
    with pytest.raises(InputError, match=f"model.zip: .*{cause}"):
        read(tmp_path, contents)


@pytest.mark.parametrize("nested", [False, True])
def test_an_archive_may_not_unpack_past_the_limit(tmp_path, monkeypatch, nested):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    large = bytes(3 * 2**20)
    with pytest.raises(InputError, match="unpacks to 3 MB; the limit is 1 MB"):
        read(tmp_path, archive(WHOLE | {"policy.pth": archive({"data/0": large}) if nested else large}))


def test_weights_run_nothing(tmp_path):
    class Creates:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="other than tensors"):
        read(tmp_path, archive(WHOLE | {"policy.pth": tensors({"weight": Creates()})}))
    assert not (tmp_path / "ran").exists()


def test_a_numpy_number_in_an_optimizer_is_read_as_a_number(tmp_path):
    saved = read(tmp_path, archive(WHOLE | {"policy.optimizer.pth": tensors({"lr": np.float64(0.25)})}))
    assert saved.parameters["policy.optimizer"] == {"lr": 0.25}
    assert saved.attributes == {"gamma": 0.5}
