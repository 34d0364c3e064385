"""Checkpoints as safetensors files. docs/checkpoints.md describes the format.

The safetensors library writes them. They are read here, because a reader must say what is wrong
with a bad file, fill replay in place, and leave nothing mapped.
"""

import hashlib
import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from rl_training.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    MissingCheckpointError,
)
from rl_training.storage.atomic import replacing
from rl_training.storage.migrations import migrate
from rl_training.storage.open_file import OpenFile
from rl_training.storage.tree import StoredArray, Tree, bytes_of, checkpoint_errors

FORMAT = "rl-training"
VERSION = 3
_AGAIN = "format_version_again"  # or one flipped bit would have a file migrated from another format

_MAX_HEADER = 100_000_000  # safetensors' own limit
_ZIP = b"PK"
_PICKLES = [bytes([0x80, protocol]) for protocol in range(2, 6)]
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    digest: str  # names this exact content
    tree: Tree
    arrays: list[StoredArray]  # as the file has them. `tree` is in the present format

    def verify(self) -> None:
        """Check every array, including those that nobody has asked for."""
        for array in self.arrays:
            array.stream()


def _name(place: list[str | int]) -> str:
    return "/".join(map(str, place))


def _split(node: Any, place: list[str | int], arrays: dict[str, np.ndarray], index: list) -> Any:
    """`node` with null in place of each array, which goes to `arrays` and is listed in `index`."""
    if isinstance(node, dict):
        return {key: _split(item, [*place, key], arrays, index) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return [_split(item, [*place, at], arrays, index) for at, item in enumerate(node)]
    if not isinstance(node, np.ndarray):
        return node
    if (name := _name(place)) in arrays:
        raise InputError(f"Cannot save two arrays as {name}. Rename the one with a slash.")
    if node.dtype not in _DTYPES.values():
        problem = f"Cannot save {name}, which is {node.dtype}"
        raise InputError(f"{problem}. A checkpoint holds booleans, integers and floats.")
    arrays[name] = array = np.asarray(node, order="C")
    index.append([place, array.dtype.name, array.shape, zlib.crc32(bytes_of(array).data)])
    return None


def _digest(state: str, index: str) -> str:
    return hashlib.sha256(f"{state}\n{index}".encode(errors="replace")).hexdigest()


def write_checkpoint(path: Path, tree: Tree, keep_as: Path | None = None) -> str:
    """Write `tree` atomically, without copying its arrays, and return its digest."""
    named, entries = dict[str, np.ndarray](), list[Any]()
    state = json.dumps(_split(tree, [], named, entries))
    index = json.dumps(entries)
    digest = _digest(state, index)
    metadata = {"format": FORMAT, "format_version": str(VERSION), _AGAIN: str(VERSION)}
    metadata |= {"state": state, "arrays": index, "sha256": digest}
    with replacing(path, keep_as) as new:
        try:
            safetensors.numpy.save_file(named, new, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
    return digest


def _read_header(source: OpenFile) -> tuple[dict[str, Any], int]:
    """The parsed header and the offset of the data."""
    path, size, start = source.path, source.size, source.read(0, 16)
    if size == 0:
        raise DamagedCheckpointError(f"{path} is empty.")
    if start[8:10] != b'{"':
        if size < 10 and not start[3:8].strip(b"\0"):
            raise DamagedCheckpointError(f"{path} is truncated: it has only {size} bytes.")
        if not start.startswith(_ZIP) and b"format_version" in source.read(16, 1 << 20):
            raise DamagedCheckpointError(f"{path} is corrupt: its header cannot be read.")
        if start.startswith((_ZIP, *_PICKLES)):
            raise CheckpointError(
                f"{path} is a zip archive or a pickle (such as a .pt or .zip file from another "
                "library), not an rl-training checkpoint. Such files can run code, so it was not "
                "opened."
            )
        # A crash can leave a file full of zeros, so this may be damage too.
        raise DamagedCheckpointError(f"{path} is not an rl-training checkpoint.")
    length = int.from_bytes(start[:8], "little")
    data = source.read(8, min(length, _MAX_HEADER, size))
    text = data.decode(errors="surrogateescape")
    try:
        header, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        header, end = None, 0
    if header is None and size < 8 + length <= _MAX_HEADER:
        raise DamagedCheckpointError(f"{path} is truncated: it ends inside its header.")
    if size < 8 + length <= _MAX_HEADER and not text[end:].strip(" "):
        raise DamagedCheckpointError(f"{path} is truncated: it ends after its header.")
    if header is None or len(data) != length or length % 8 or text[end:].strip(" "):
        raise DamagedCheckpointError(f"{path} is corrupt: its header cannot be read.")
    return header, 8 + length


def _checked_metadata(path: Path, header: dict[str, Any]) -> dict[str, str]:
    metadata = header.get("__metadata__")
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        if "sha256" in str(header) and "format_version" in str(header):
            raise DamagedCheckpointError(f"{path} is corrupt: its header has been changed.")
        raise CheckpointError(f"{path} is a safetensors file, but not an rl-training checkpoint.")
    version = str(metadata.get("format_version"))
    if version.isascii() and version.isdigit() and len(version) < 10 and int(version) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this rl-training reads "
            f"({VERSION}). Upgrade rl-training to open it."
        )
    state, index = metadata.get("state"), metadata.get("arrays")
    texts = isinstance(state, str) and isinstance(index, str)
    known = version in map(str, range(1, VERSION + 1))
    known &= metadata.get(_AGAIN) == (None if version in ("1", "2") else version)
    if not known or not texts or metadata.get("sha256") != _digest(state, index):  # type: ignore[arg-type]
        raise DamagedCheckpointError(f"{path} is corrupt: its header's checksum does not match.")
    return metadata


def _locate(source: OpenFile, header: dict[str, Any], entry: list, start: int) -> StoredArray:
    place, dtype, shape, checksum = entry
    name = _name(place)
    try:
        found = header[name]
        kind, (begin, end) = _DTYPES[found["dtype"]], found["data_offsets"]
        whole = all(type(n) is int and 0 <= n < 2**48 for n in (begin, end, *shape))
        agree = whole and (kind.name, found["shape"]) == (dtype, shape)
        if agree and end - begin == math.prod(shape) * kind.itemsize:
            return StoredArray(source, name, kind, tuple(shape), start + begin, checksum)
    except (KeyError, TypeError, ValueError):
        pass
    raise DamagedCheckpointError(f"{source.path} is corrupt: the entry for {name} is wrong.")


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and check the header. Each array is checked when it is read."""
    try:
        source = OpenFile(path)
    except FileNotFoundError:
        raise MissingCheckpointError(f"There is no checkpoint at {path}.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot open the checkpoint {path}: {error.strerror}.") from None
    header, start = _read_header(source)
    metadata = _checked_metadata(path, header)
    arrays = []
    with checkpoint_errors(path):
        tree, index = json.loads(metadata["state"]), json.loads(metadata["arrays"])
        for entry in index:
            arrays.append(_locate(source, header, entry, start))
            *parents, last = entry[0]
            node = tree
            for parent in parents:
                node = node[parent]
            node[last] = arrays[-1]
        if not isinstance(tree, dict):
            raise TypeError("its state is not a mapping")
    sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
    size, expected = source.size, start + sum(sizes)
    if size < expected:
        problem = f"{path} is truncated: it has {size:,} of its {expected:,} bytes."
        raise DamagedCheckpointError(problem)
    if size > expected or any(a.offset + n > size for a, n in zip(arrays, sizes, strict=True)):
        raise DamagedCheckpointError(f"{path} is corrupt: its length does not match its header.")
    with checkpoint_errors(path):
        migrate(tree, int(metadata["format_version"]))
    return Checkpoint(path, metadata["sha256"], tree, arrays)
