"""Names that follow from contents."""

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_INSTALL_FOLDERS = ("site-packages", "dist-packages")  # a virtual environment may see those of another
_READ_BYTES = 4 << 20


def digest(*facts: object) -> str:
    """Of values whose `repr` says all there is to them."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def file_digest(file: BinaryIO) -> str:
    """Of the rest of an open file."""
    found = xxh3_128()
    while chunk := file.read(_READ_BYTES):
        found.update(chunk)
    return found.hexdigest()


def code_digest(imports: Sequence[str] = ()) -> str:
    """Of the code that a prepared model depends on: serrate, torch, and the modules of `--import`.

    It is of the files as this process first found them, or as they were when it last reloaded such a module.
    """
    loaded = tuple(id(getattr(sys.modules.get(name), "__spec__", None)) for name in imports)
    return _first_found(tuple(imports), loaded)


def code_on_disk(imports: Sequence[str]) -> str:
    """The same for a process that started now."""
    return digest(_own_code(), _imported_code(sorted({name.partition(".")[0] for name in imports})))


@cache
def _first_found(imports: tuple[str, ...], _loaded: tuple[int, ...]) -> str:
    return code_on_disk(imports)


def _own_code() -> str:
    return digest(version("torch"), _contents(_code_in(Path(__file__).parents[1])))


def _imported_code(packages: Sequence[str]) -> str:
    """Each package whole, and so too the user's own packages that these import. Nothing is run to find them."""
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")]
    facts, pending, seen = list[object](), list(packages), {*packages, "serrate", "torch", *sys.stdlib_module_names}
    for name in pending:
        for place in _places_of(name):
            is_installed = any(map(place.is_relative_to, installed)) or place.parent.name in _INSTALL_FOLDERS
            if is_installed and name not in packages:
                facts.append((name, place.stat().st_mtime_ns))  # an upgrade writes it anew
                continue
            files = _code_in(place) if place.is_dir() else [place]
            if not is_installed and not place.is_dir():
                files += sorted(place.parent.glob("*.so"))  # for `torch.ops.load_library`
            facts.append((name, _contents(files)))
            pending += (found := [] if is_installed else sorted(set(_imported_by(files)) - seen))
            seen.update(found)
    return digest(facts)


def _places_of(package: str) -> list[Path]:
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
            return list(dict.fromkeys(path.resolve() for path in map(Path, places) if path.exists()))
    return []


def _imported_by(files: Iterable[Path]) -> Iterator[str]:
    for path in (path for path in files if path.suffix == ".py"):
        for package, names in _IMPORT.findall(path.read_bytes()):
            yield from re.findall(r"(?:^|,)\s*(\w+)", (package or names).decode())


def _code_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".so") and path.is_file())


def _contents(files: Iterable[Path]) -> list[str]:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append(file_digest(file))
    return found
