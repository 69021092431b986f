"""HDF5 files: written whole or not at all, and read without going beyond the file."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sb3_ext.errors import InputError
from sb3_ext.storage.files import atomic_write

_CHUNK_BYTES, _MOST_CHUNK_ROWS = 2**19, 2**12
_LARGEST_CHUNK_READ = 2**28  # a chunk is inflated whole
# For any other filter, the library would look for a plugin to load.
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}
_DAMAGE = (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError)  # how h5py reports it


@contextmanager
def creating(path: str | Path) -> Iterator[h5py.File]:
    """Create a file, whole or not at all, in HDF5 1.10's format: the first with checksums on its indices."""
    with atomic_write(path) as partial:
        try:
            # No chunk cache: the library crashes the process if the disk is full when it flushes one.
            with h5py.File(partial.name, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0) as file:
                yield file
        except (OSError, RuntimeError) as error:
            if refusal := _refusal_to_grow(Path(partial.name)):
                raise OSError(refusal.errno, refusal.strerror, str(path)) from error
            raise


def _refusal_to_grow(path: Path) -> OSError | None:
    """Ask the system whether a file can grow, since h5py's error at closing one on a full disk has no error number."""
    try:
        if path.is_file():
            with path.open("ab") as file:
                file.write(os.urandom(4 * _CHUNK_BYTES))  # zeros might be compressed to nothing
                os.fsync(file.fileno())
    except OSError as error:
        return error
    return None


def new_table(file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype, block: int) -> h5py.Dataset:
    """Create a dataset to write `block` rows at a time. Its compressed, checksummed chunks divide a block."""
    if 0 in shape:
        return file.create_dataset(name, shape, dtype)
    most = min(max(_CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1), _MOST_CHUNK_ROWS)
    rows = min(next(rows for rows in range(most, 0, -1) if block % rows == 0), shape[0])
    filters = {"compression": "gzip", "compression_opts": 1, "shuffle": dtype.itemsize > 1, "fletcher32": True}
    return file.create_dataset(name, shape, dtype, chunks=(rows, *shape[1:]), **filters)


@contextmanager
def reading(path: str | Path) -> Iterator[h5py.File]:
    """Open a file. Whatever is wrong with it leaves the block as an `InputError` that names it."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except PermissionError as error:
        raise InputError(f"{path}: permission denied") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or not an HDF5 file: {error}") from error


def own_dataset(file: h5py.File, name: str) -> h5py.Dataset | None:
    """Find a dataset, and check that reading it opens no other file and loads no code."""
    node: Any = file
    for part in name.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise InputError(f"{name} is a link, and links are not followed")
        node = node[part]
    if not isinstance(node, h5py.Dataset):
        return None
    if node.is_virtual or node.external:
        raise InputError(f"{name} has its data in other files, which are not opened")
    settings = node.id.get_create_plist()
    if unknown := {settings.get_filter(index)[0] for index in range(settings.get_nfilters())} - _FILTERS:
        raise InputError(f"{name} needs the HDF5 filter {min(unknown)}, and only gzip and lzf are read")
    if node.chunks and math.prod(node.chunks) * node.dtype.itemsize > _LARGEST_CHUNK_READ:
        raise InputError(f"{name} has chunks of over {_LARGEST_CHUNK_READ // 2**20} MiB")
    if not _is_written(node):
        raise InputError(f"parts of {name} were never written")
    return node


def _is_written(dataset: h5py.Dataset) -> bool:
    """Whether all of a dataset is stored. The rest would read as zeros, and a small file could declare any number."""
    if dataset.chunks is None:
        return dataset.id.get_storage_size() >= dataset.nbytes
    needed = math.prod(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return dataset.id.get_num_chunks() >= needed
