"""What a prepared model depends on, and so its key in the cache. It needs no torch."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from serrate.core.cache.entries import default_cache_dir
from serrate.core.host import processor
from serrate.core.settings import Batching, Settings
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.graph.pt2.container import identify, open_zip


@dataclass(frozen=True)
class PrepareJob:
    """One archive, to be prepared for one server's settings."""

    archive: Path
    settings: Settings
    batching: Batching
    identity: str
    code: str
    """A digest of serrate and torch, as the process that made the job found them."""
    has_items: bool = False

    @property
    def cache_dir(self) -> Path:
        return cache_dir_of(self.settings)

    @property
    def key(self) -> str:
        own = self.settings
        return _digest(
            self.identity, self.batching, own.table_dtype, bool(own.shards), own.import_, self.code, self.has_items
        )

    def tuning_note(self, compiled: bool = False) -> str:
        """The name under which the tuner's choices lie beside the model."""
        own = self.settings
        facts = own.device, own.threads, own.native, own.backend, own.cuda_graphs, own.tables_on_host, compiled
        return f"tuning-{_digest(*facts, own.precision, processor())}"


def cache_dir_of(settings: Settings) -> Path:
    return (settings.cache_dir or default_cache_dir()).absolute()


def job_for(archive: Path, settings: Settings, batching: Batching = Batching.AUTO) -> PrepareJob:
    with explaining(archive), open_zip(archive) as (file, zipped):
        return PrepareJob(archive, settings, batching, identify(file, zipped).identity, installed_code())


@contextmanager
def explaining(archive: Path) -> Iterator[None]:
    """Whatever goes wrong with the model becomes a one-line `LoadError` that names the archive."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # a damaged archive can go wrong in any step, in any way
        known = isinstance(error, SerrateError | MemoryError)
        cause = str(error) if known else f"serrate can't make sense of it ({type(error).__name__}: {error!s:.200})"
        raise LoadError(f"can't load {archive}: {' '.join(cause.split()) or 'there is no memory for it'}") from error


@cache
def installed_code() -> str:
    """Any change to serrate or to torch makes the cache stale."""
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".so"))
    return _digest(version("torch"), *(hashlib.sha256(path.read_bytes()).digest() for path in files))


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
