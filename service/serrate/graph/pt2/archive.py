"""Reads a `.pt2` file as data. Its pickles, guard code and shape expressions are never run."""

import json
import math
import mmap
import os
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from serrate.errors import LoadError
from serrate.graph.pt2 import schema
from serrate.graph.pt2.container import REDO, has_checksums, identify, open_zip
from serrate.graph.pt2.members import members_of

_CHUNK = 4 << 20
_ENTRY_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the padding that follow it
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # or Linux refuses to map a file that is larger than memory
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in the file."""

    name: str
    entry: zipfile.ZipInfo
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()

    def view_of(self, storage: Tensor) -> Tensor:
        return storage.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@contextmanager
def open_archive(path: Path, progress: Progress | None = None) -> Iterator["Archive"]:
    with open_zip(path) as (file, zipped):
        yield Archive(file, zipped, progress)


class Archive:
    def __init__(self, file: BinaryIO, zipped: zipfile.ZipFile, progress: Progress | None) -> None:
        self._file, self._zip, self._progress = file, zipped, progress
        self._entries = {entry.filename.partition("/")[2]: entry for entry in zipped.infolist()}
        self._done, self._total = 0, sum(entry.file_size for entry in zipped.infolist())
        self.identity, self.fingerprint = identify(file, zipped)
        if not has_checksums(zipped):
            for entry in zipped.infolist():
                del entry.CRC  # zipfile then checks none
        model = self._model_name()
        self.export = self._read_export(self._json(f"models/{model}.json"))
        self._payloads = {
            name: (folder, payload)
            for folder in ("weights", "constants")
            for name, payload in self._read_payloads(f"data/{folder}/{model}_{folder}_config.json").items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._payloads

    def own_member(self, name: str) -> bytes | None:
        """One of serrate's own files in it."""
        return members_of(self._zip, name).get(name)

    def aliases_of(self, name: str) -> tuple[str, ...]:
        """The other names of one tensor, as where a model ties two modules' weights. The graph uses only one."""
        return tuple(
            other for other, own in self._payloads.items() if other != name and own == self._payloads.get(name)
        )

    def stored(self, name: str) -> Stored:
        if name not in self._payloads:
            raise LoadError(f"it lacks the weight {name!r}: export it again")
        folder, payload = self._payloads[name]
        meta = payload.tensor_meta
        if payload.use_pickle or meta is None:
            raise LoadError(f"{name!r} is a pickle, which could run code: export the model with plain tensors only")
        entry = self._entry(f"data/{folder}/{payload.path_name}")
        shape, strides = (tuple(size["as_int"] for size in sizes) for sizes in (meta.sizes, meta.strides))
        stored = Stored(name, entry, schema.dtype_of(meta.dtype), shape, strides, meta.storage_offset["as_int"])
        if stored.bytes and (meta.device["type"] == "meta" or not entry.file_size):
            raise LoadError(f"{name!r} has no values (a meta-device weight): load the checkpoint, then export again")
        last = stored.offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if stored.bytes and (last + 1) * stored.dtype.itemsize > entry.file_size:
            raise LoadError(f"it is damaged ({name!r} has fewer bytes than its shape needs): export it again")
        return stored

    def read(self, stored: Stored) -> Tensor:
        if not stored.bytes:
            return torch.empty(stored.shape, dtype=stored.dtype)
        return stored.view_of(self.storage_of(stored))

    def storage_of(self, stored: Stored) -> Tensor:
        """The bytes of its entry, which other tensors may share."""
        storage = torch.empty(stored.entry.file_size, dtype=torch.uint8)
        memory, at = storage.numpy().data, 0
        for chunk in self._stream(stored.entry):
            memory[at : at + len(chunk)] = chunk
            at += len(chunk)
        return storage

    def chunks(self, stored: Stored) -> Iterator[bytes]:
        """The tensor's bytes in row order. Unless it is a strided view, it is never in memory whole."""
        if not stored.is_contiguous:
            yield self.read(stored).contiguous().view(torch.uint8).numpy().tobytes()
            return
        start = stored.offset * stored.dtype.itemsize
        for chunk in self._stream(stored.entry):
            yield chunk[max(start, 0) : max(start + stored.bytes, 0)]
            start -= len(chunk)

    def start_of(self, stored: Stored) -> int:
        """Where in the file its first row is."""
        if stored.entry.compress_type != zipfile.ZIP_STORED:
            raise LoadError(
                f"{stored.name!r} is compressed, so it can't be read in parts: use the file as torch wrote it"
            )
        if not stored.is_contiguous:
            raise LoadError(f"{stored.name!r} is a strided view, so it can't be read in parts: export it contiguous")
        header = os.pread(self._file.fileno(), _ENTRY_HEADER.size, stored.entry.header_offset)
        skipped: int = _ENTRY_HEADER.size + sum(_ENTRY_HEADER.unpack(header))
        return stored.entry.header_offset + skipped + stored.offset * stored.dtype.itemsize

    def can_map(self, stored: Stored) -> bool:
        return stored.entry.compress_type == zipfile.ZIP_STORED and stored.is_contiguous

    def map(self) -> mmap.mmap:
        """The whole file. Only the pages that are touched are read, and a write stays in this process."""
        memory = mmap.mmap(self._file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        memory.madvise(mmap.MADV_RANDOM)
        return memory

    def read_into(self, memory: memoryview, start: int) -> None:
        while memory.nbytes:
            count = os.preadv(self._file.fileno(), [memory[: 64 * _CHUNK]], start)
            if not count:
                raise EOFError("it ends early")
            memory, start = memory[count:], start + count

    def _stream(self, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        left = entry.file_size
        with self._zip.open(entry) as file:
            while chunk := file.read(_CHUNK):
                left -= len(chunk)
                self._done += len(chunk)
                if self._progress:
                    self._progress(min(self._done, self._total), self._total)
                yield chunk
        if left:
            raise EOFError(f"{entry.filename!r} ends early")

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self._entries:
            raise LoadError(f"it lacks {name!r}, so it is damaged or from a torch before 2.9: export it again")
        return self._entries[name]

    def _json(self, name: str) -> bytes:
        return self._zip.read(self._entry(name))

    def _model_name(self) -> str:
        names = self._entries.keys()
        models = [match[1] for name in names if (match := re.fullmatch(r"models/([^/]+)\.json", name))]
        if "byteorder" in names and self._json("byteorder") != b"little":
            raise LoadError("its weights are big-endian: export it again on a little-endian machine")
        if len(models) == 1 or "model" in models:
            return "model" if "model" in models else models[0]
        if models:
            raise LoadError(f"it holds several programs ({', '.join(map(repr, models))}): save one per archive")
        if any(name.startswith("data/aotinductor/") for name in names):
            raise LoadError(f"it is an AOTInductor package, which is machine code and not a graph: {REDO}")
        if "constants.pkl" in names or any(name.startswith("code/") for name in names):
            raise LoadError(f"it is a TorchScript file, not a torch.export archive: {REDO}")
        if "data.pkl" in names:
            raise LoadError(f"it is a torch.save checkpoint, which has no graph: load it into your model and {REDO}")
        if any("serialized_exported_program" in entry.filename for entry in self._zip.infolist()):
            raise LoadError("it is in the format of torch 2.7 and before, with pickled weights: export it again")
        raise LoadError(f"it is a zip file but not a torch.export archive: {REDO}")

    @staticmethod
    def _read_export(text: bytes) -> schema.Export:
        document = json.loads(text)  # torch may write infinities and NaN as bare words, which msgspec refuses
        header = msgspec.convert(document, schema.Versioned)
        version = header.schema_version
        if version.major != schema.MAJOR_VERSION:
            advice = "upgrade serrate, or use an older" if version.major > schema.MAJOR_VERSION else "use a newer"
            raise LoadError(
                f"its schema is version {version.major}.{version.minor}, from torch {header.torch_version!r}, "
                f"and serrate reads version {schema.MAJOR_VERSION}: {advice} torch to export"
            )
        return msgspec.convert(document, schema.Export)

    def _read_payloads(self, name: str) -> dict[str, schema.Payload]:
        return msgspec.json.decode(self._json(name), type=schema.Payloads).config
