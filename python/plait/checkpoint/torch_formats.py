"""PyTorch's single files and torch.distributed.checkpoint folders, one tensor at a time.

Both hold pickles, which are read with only the few classes that the formats need.
"""

import ctypes
import io
import mmap
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import EnumType
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata

from plait._native import core
from plait.checkpoint.nesting import Flattened, nested
from plait.checkpoint.stored_state import StoredState
from plait.errors import PlaitError, UsageError

_METADATA_PARTS = (
    "Metadata MetadataIndex StorageMeta TensorProperties TensorStorageMetadata "
    "BytesStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING"
)
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(metadata.__name__, name): getattr(metadata, name) for name in _METADATA_PARTS.split()},
    **{
        ("torch", name): each for name, each in vars(torch).items() if isinstance(each, torch.dtype)
    },
    (filesystem.__name__, "_StorageInfo"): filesystem._StorageInfo,
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    ("pathlib", "PosixPath"): PosixPath,
    ("pathlib._local", "PosixPath"): PosixPath,
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PlaitError:
        raise
    except pickle.UnpicklingError:
        raise UsageError(
            f"[convert] {path} is damaged, or holds objects that only running its code would "
            "rebuild. Save plain tensors and values."
        ) from None
    except Exception as error:  # A damaged pickle or archive raises nearly any kind.
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise UsageError(f"[convert] {path} cannot be read: {reason}.") from None


def read_file(path: Path) -> StoredState:
    is_mapped = zipfile.is_zipfile(path)
    with _reading(path):
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
        flat = Flattened(state)
    if odd := [
        key
        for key, x in flat.tensors.items()
        if core.is_dtensor(x) or x.layout != torch.strided or x.is_meta
    ]:
        raise UsageError(f"[convert] {odd[0]} in {path} is not a whole, dense tensor.")

    def read(name: str) -> Tensor:
        copy = flat.tensors[name].detach().clone()
        if is_mapped:
            _unload(flat.tensors[name].untyped_storage())
        return copy

    metas = {name: each.detach().to("meta") for name, each in flat.tensors.items()}
    return StoredState(metas, read, flat.values, flat.routes)


def _unload(storage: torch.UntypedStorage) -> None:
    """Gives a mapped file's pages back, which would otherwise pile up in this process."""
    first = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


class _Record:
    """Is pickled as the tensor whose bytes are the archive's record `number`."""

    def __init__(self, number: int, meta: Tensor) -> None:
        self.key, self.meta = str(number), meta.contiguous()

    def __reduce__(self) -> Any:
        geometry = (0, tuple(self.meta.shape), self.meta.stride())
        rest: Any = (False, OrderedDict(), self.meta.dtype)
        return torch._utils._rebuild_tensor_v3, (_Storage(self), *geometry, *rest)


class _Storage:
    def __init__(self, record: _Record) -> None:
        self.id = ("storage", torch.UntypedStorage, record.key, "cpu", record.meta.nbytes)


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: object) -> Any:
        return item.id if isinstance(item, _Storage) else None


def write_file(state: StoredState, path: Path) -> None:
    """torch.save would need all tensors at once, so this writes its archive record by record."""
    records = {
        name: _Record(*entry)
        for name, entry in zip(state.tensors, enumerate(state.tensors.values()), strict=True)
    }
    items = records | {alias: records[name] for alias, name in state.aliases.items()} | state.values
    _Pickler(buffer := io.BytesIO(), protocol=2).dump(nested(items, state.routes))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", buffer.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for name, record in records.items():
            _add_aligned(archive, f"archive/data/{record.key}", state.read(name))


def _add_aligned(archive: Any, name: str, tensor: Tensor) -> None:
    """Padding in the entry's extra field puts its bytes where mmap can use them as they are."""
    entry = zipfile.ZipInfo(name)
    padding = -(archive.fp.tell() + 30 + len(name) + 4 + 20) % 64  # The 20 are ZIP64's sizes.
    entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
    with archive.open(entry, "w", force_zip64=True) as record:
        record.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def _enum_member(kind: Any, name: str) -> Any:
    """Early releases of Python 3.11 pickle one as a call of getattr, which may do nothing else."""
    if not isinstance(kind, EnumType) or name not in kind.__members__:
        raise pickle.UnpicklingError("getattr")
    return kind.__members__[name]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(name)
        return _ALLOWED[module, name]


def read_folder(folder: Path) -> StoredState:
    with _reading(listing := folder / ".metadata"), listing.open("rb") as file:
        index = _MetadataUnpickler(file).load()
        entries = dict(index.state_dict_metadata)
        chunked = {key: x for key, x in entries.items() if hasattr(x, "chunks")}
        metas = {
            key: torch.empty(x.size, dtype=x.properties.dtype, device="meta")
            for key, x in chunked.items()
        }
        routes = {key: tuple(route) for key, route in dict(index.planner_data or {}).items()}

    def load(name: str, offsets: Any = None) -> Any:
        with _reading(listing):
            place = index.storage_data[metadata.MetadataIndex(name, offsets)]
            if Path(place.relative_path).name != place.relative_path:
                raise UsageError(f"[convert] {listing} names a file outside its folder.")
        with _reading(path := folder / place.relative_path), path.open("rb") as file:
            file.seek(place.offset)
            contents = io.BytesIO(file.read(min(place.length, path.stat().st_size)))
            return torch.load(contents, map_location="cpu", weights_only=True)

    def read(name: str) -> Tensor:
        with _reading(listing):
            whole, filled = torch.zeros_like(metas[name], device="cpu"), 0
            for chunk in chunked[name].chunks:
                box = zip(chunk.offsets, chunk.sizes, strict=True)
                part = whole[tuple(slice(start, start + size) for start, size in box)]
                if part.numel() > 0:
                    filled += part.copy_(load(name, chunk.offsets).view(part.shape)).numel()
        if filled != whole.numel():
            raise UsageError(f"[convert] The chunks in {listing} do not cover {name}.")
        return whole

    return StoredState(metas, read, {key: load(key) for key in entries if key not in metas}, routes)


def write_folder(state: StoredState, folder: Path) -> None:
    folder.mkdir()
    entries: dict[str, Any] = {}
    places = {}
    with (folder / "__0_0.distcp").open("wb") as file:

        def add(name: str, item: Any, offsets: Any = None) -> None:
            start = file.tell()
            torch.save(item, file)
            place = filesystem._StorageInfo(Path(file.name).name, start, file.tell() - start)
            places[metadata.MetadataIndex(name, offsets)] = place

        for name, meta in state.tensors.items():
            chunk = metadata.ChunkStorageMetadata(torch.Size([0] * meta.dim()), meta.shape)
            properties = metadata.TensorProperties(dtype=meta.dtype)
            entries[name] = metadata.TensorStorageMetadata(properties, meta.shape, [chunk])
            add(name, state.read(name), chunk.offsets)
        for name, value in state.values.items():
            entries[name] = metadata.BytesStorageMetadata()
            add(name, value)
    for alias, name in state.aliases.items():
        entries[alias], origin = entries[name], entries[name].chunks[0].offsets
        places[metadata.MetadataIndex(alias, origin)] = places[metadata.MetadataIndex(name, origin)]
    routes = {
        name: tuple(
            x.removeprefix("#") if isinstance(x, str) else x
            for x in state.routes.get(name, (name,))
        )
        for name in entries
    }
    index = metadata.Metadata(entries, routes, places, version=filesystem.CURRENT_DCP_VERSION)
    (folder / ".metadata").write_bytes(pickle.dumps(index))
