"""Plain data in one checksummed file: an uncompressed zip of `state.json` and raw arrays. There is no pickle in it.

Arrays are written from where they lie and can be read into where they belong, so a large one is never held twice.
"""

import json
import math
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sb3_ext.errors import InputError
from sb3_ext.storage.files import atomic_write

FORMAT = 2

State = dict[str, Any]  # named fields, each a value for which `is_plain` holds

_TAG = "$"
_CHUNK_BYTES = 1 << 22
_JSON_TYPES = {type(None), bool, int, float, str}
_ARRAY_KINDS = "biufcSU"


class DamagedSnapshotError(InputError):
    """The file is cut short, fails its checksum or is not a snapshot."""


def is_plain(value: object) -> bool:
    """Whether a snapshot can hold `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in _ARRAY_KINDS or (value.dtype == object and is_plain(value.ravel().tolist()))
    if isinstance(value, dict):
        return is_plain(list(value)) and is_plain(list(value.values()))
    if isinstance(value, list | tuple | deque | set):
        return set(map(type, value)) <= _JSON_TYPES or all(map(is_plain, value))
    return type(value) in _JSON_TYPES or isinstance(value, bytes | torch.Tensor)


def write_snapshot(path: Path, state: State) -> None:
    """Write `state` to `path`, whole or not at all."""
    arrays: list[np.ndarray] = []
    encoded = _encode(state, arrays)
    description = json.dumps({"format": FORMAT, "arrays": len(arrays), "state": encoded})
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("state.json", description)
        for index, array in enumerate(arrays):
            with archive.open(f"arrays/{index}", "w", force_zip64=array.nbytes > 2**30) as member:
                for chunk in _chunks(np.ascontiguousarray(array)):
                    member.write(chunk)


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    contents = array.reshape(-1).view(np.uint8).data
    return (contents[start : start + _CHUNK_BYTES] for start in range(0, len(contents), _CHUNK_BYTES))


def _encode(value: object, arrays: list[np.ndarray]) -> object:
    """Turn `value` into JSON data, and append its arrays to `arrays`."""
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {_TAG: "objects", "shape": value.shape, "of": _encode(value.ravel().tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {_TAG: "array", "index": len(arrays) - 1, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return {_TAG: "scalar", "dtype": value.dtype.str, "of": value.tobytes().hex()}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "of": value.hex()}
    if isinstance(value, torch.Tensor):
        kind, tensor = ("bfloat16", value.float()) if value.dtype == torch.bfloat16 else ("tensor", value)
        return {_TAG: kind, "cpu": value.is_cpu, "of": _encode(tensor.detach().cpu().numpy(), arrays)}
    if isinstance(value, dict):
        if all(type(key) is str and key != _TAG for key in value):
            return {key: _encode(item, arrays) for key, item in value.items()}
        return {_TAG: "dict", "of": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list):
        return _encode_list(value, arrays)
    if isinstance(value, deque):
        return {_TAG: "deque", "maxlen": value.maxlen, "of": _encode_list(list(value), arrays)}
    if isinstance(value, tuple | set):
        return {_TAG: "tuple" if isinstance(value, tuple) else "set", "of": _encode_list(list(value), arrays)}
    raise TypeError(f"a checkpoint holds numbers, text, arrays and containers of them, not a {type(value).__name__}")


def _encode_list(items: list[Any], arrays: list[np.ndarray]) -> object:
    types = set(map(type, items))
    if types <= _JSON_TYPES:
        return items
    all_numpy = len(types) == 1 and isinstance(items[0], np.ndarray | np.number)
    if all_numpy and len(items) > 8 and len({(item.dtype, item.shape) for item in items}) == 1:
        return {_TAG: "rows", "of": _encode(np.stack(items), arrays)}
    return [_encode(item, arrays) for item in items]


@dataclass
class StoredArray:
    """An array that is still in the file."""

    archive: zipfile.ZipFile
    member: str
    dtype: np.dtype
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return array

    def read_into(self, array: np.ndarray) -> None:
        if not array.flags.c_contiguous:
            array[...] = self.read()
            return
        with self.archive.open(self.member) as member:
            for chunk in _chunks(array):
                chunk[:] = member.read(len(chunk))


class Snapshot:
    """An open, verified file. Its state is a dict whose entries are read one at a time."""

    def __init__(self, archive: zipfile.ZipFile, version: int, state: State) -> None:
        self._archive, self._state = archive, state
        self.format, self.names = version, list(state)

    def read(self, key: str, device: torch.device | str = "cpu", lazy: bool = False) -> Any:
        """Read one entry. Tensors from an accelerator go to `device`. With `lazy`, arrays come as `StoredArray`."""
        return self._decode(self._state[key], device, lazy)

    def _decode(self, node: object, device: torch.device | str, lazy: bool) -> Any:
        if isinstance(node, list):
            return [self._decode(item, device, lazy) for item in node]
        if not isinstance(node, dict):
            return node
        if _TAG not in node:
            return {key: self._decode(item, device, lazy) for key, item in node.items()}
        if node[_TAG] == "array":
            stored = self._stored_array(node)
            return stored if lazy else stored.read()
        return _rebuilt(node, self._decode(node["of"], device, lazy=False), device)

    def _stored_array(self, node: State) -> StoredArray:
        stored = StoredArray(self._archive, f"arrays/{node['index']}", np.dtype(node["dtype"]), tuple(node["shape"]))
        size = math.prod(stored.shape) * stored.dtype.itemsize
        if stored.dtype.kind not in _ARRAY_KINDS or size != self._archive.getinfo(stored.member).file_size:
            raise DamagedSnapshotError(f"{stored.member} is not the array that it is said to be")
        return stored


def _rebuilt(node: State, contents: Any, device: torch.device | str) -> object:
    match node[_TAG]:
        case "scalar":
            return np.frombuffer(bytes.fromhex(contents), np.dtype(node["dtype"]))[0]
        case "bytes":
            return bytes.fromhex(contents)
        case "tensor" | "bfloat16" as kind:  # NumPy has no bfloat16
            tensor = torch.from_numpy(contents).to("cpu" if node["cpu"] else device)
            return tensor if kind == "tensor" else tensor.bfloat16()
        case "objects":
            return np.fromiter(contents, dtype=object).reshape(node["shape"])
        case "deque":
            return deque(contents, node["maxlen"])
        case kind:
            return {"dict": dict, "tuple": tuple, "set": set, "rows": list}[kind](contents)


@contextmanager
def open_snapshot(path: Path) -> Iterator[Snapshot]:
    """Open a snapshot for reading. Every checksum has been verified by the time the block starts."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            description = _verified_description(archive, path.stat().st_size)
        except (zipfile.BadZipFile, OSError, EOFError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise DamagedSnapshotError(f"{path} is damaged ({error})") from error
        if (version := description["format"]) > FORMAT:
            raise InputError(f"{path} has format {version}; this sb3-ext reads up to {FORMAT}. Upgrade sb3-ext.")
        yield Snapshot(archive, version, description["state"])


def _verified_description(archive: zipfile.ZipFile, file_size: int) -> State:
    members = archive.infolist()
    if any(m.compress_type != zipfile.ZIP_STORED for m in members) or sum(m.file_size for m in members) > file_size:
        raise ValueError("it unpacks to more than its own size")
    if failed := archive.testzip():
        raise ValueError(f"{failed} fails its checksum")
    description = json.loads(archive.read("state.json"))
    if description["format"] <= FORMAT and (description["arrays"] != len(members) - 1 or "state" not in description):
        raise ValueError("a part is missing")
    return description
