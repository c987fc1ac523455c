"""The files that `serrate predict` is given: their formats, which must not be written over, and how one is written."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from serrate.core.config_files.source import config_path
from serrate.core.text import unicode_form
from serrate.core.writing import replacing
from serrate.datafiles.formats import Kind, format_of
from serrate.errors import ConfigError
from serrate.graph.tables.deltas import folder_beside
from serrate.repository.layout import POLICY, PROFILE_SUFFIX
from serrate.repository.mapping import map_config
from serrate.repository.revision import Revision

STANDARD_STREAM = Path("-")
STDIN, STDOUT = 0, 1


def input_kind(source: Path) -> Kind:
    if source != STANDARD_STREAM and stat.S_ISDIR(source.stat().st_mode):
        return "parquet"
    if source.suffix.lower() == ".txt" and source.is_file():  # JSON Lines, or Excel's name for a table with tabs
        with source.open("rb") as file:
            start = file.read(4096)
        return "jsonl" if start.decode(unicode_form(start), "ignore").lstrip()[:1] in "{" else "tsv"
    return format_of(source).kind or "jsonl"


def output_kind(target: Path) -> Kind:
    if target.is_dir():
        raise ConfigError(f"the output {target} is a folder; name a file")
    return format_of(target).kind or "jsonl"


def model_files(archive: Path, revision: Revision) -> dict[Path, str]:
    """Those beside the archive that loading it reads, or would read, and what a message calls each."""
    config, folder = map_config(revision.rules), archive.parent
    return {
        config_path(archive): "the model's rules",
        folder / POLICY: "the model's versions",
        folder / f"{archive.stem}{PROFILE_SUFFIX}": "the model's profile",
        folder / folder_beside(archive.name): "the model's deltas",
        **{folder / name: "a vocabulary of the model" for name, _ in config.vocabularies},
        **({folder / config.items.file: "the model's items"} if config.items and config.items.file else {}),
    }


def refuse_to_overwrite(target: Path, needed: Mapping[Path, str]) -> None:
    """Under any name. Nor may it add a file to a `needed` folder, which the next run would take for one of its own."""
    written = _identity(target, STDOUT)
    for path, name in needed.items():
        is_folder = path != STANDARD_STREAM and path.is_dir()
        if is_folder and target != STANDARD_STREAM and target.resolve().is_relative_to(path.resolve()):
            raise ConfigError(f"the output is in the folder of {name}; write to another")
        if written and any(_identity(file, STDIN) == written for file in (_files_in(path) if is_folder else [path])):
            raise ConfigError(f"the output is the same file as {'one of ' * is_folder}{name}; write to another")


@contextmanager
def open_output(target: Path) -> Iterator[IO[bytes]]:
    """It compresses as the name says. A file is replaced once the block has succeeded, and a link to it stays one."""
    with ExitStack() as stack:
        file: IO[bytes]
        if target == STANDARD_STREAM or (target.is_symlink() and _is_standard_output(target)):
            file = stack.enter_context(open(STDOUT, "wb", closefd=False))
        elif target.exists() and not target.is_file():  # a pipe or a device
            file = stack.enter_context(target.open("wb"))
        else:
            draft = stack.enter_context(replacing(target.resolve()))
            try:
                file = stack.enter_context(draft.open("wb"))
            except OSError as error:
                raise ConfigError(f"can't write {target}: {error.strerror}") from None
            with suppress(OSError):
                shutil.copymode(target, draft)
        yield stack.enter_context(format_of(target).writing(file))


@contextmanager
def unchanged(source: Path, may_grow: bool) -> Iterator[None]:
    """Raises `ConfigError` if the file was written to during the block. One that is renamed over it does no harm."""
    if source == STANDARD_STREAM or not source.is_file():
        yield
        return
    with source.open("rb") as file:
        before = os.fstat(file.fileno())
        yield
        after = os.fstat(file.fileno())
    has_changed = (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
    if has_changed and not (may_grow and after.st_size > before.st_size):
        raise ConfigError(
            f"{source} changed while it was read, so rows may be cut or missing; score it once it is whole"
        )


def _is_standard_output(target: Path) -> bool:
    return target.exists() and os.path.samestat(target.stat(), os.fstat(STDOUT))


def _identity(path: Path, stream: int) -> tuple[int, int] | None:
    """Of a regular file."""
    with suppress(OSError):
        found = os.fstat(stream) if path == STANDARD_STREAM else path.stat()
        return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
