"""What a prepared model depends on, and so its key in the cache. It needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from serrate.core.cache.cache import cache_dir_of
from serrate.core.cache.entries import EntryMissing
from serrate.core.digests import code_digest, digest
from serrate.core.host import processor
from serrate.core.processes.jobs import Cancelled, Killed
from serrate.core.samples import Magnitudes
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
    """The `code_digest`, as the process that made the job found them."""
    has_items: bool = False
    archive_bytes: int = 0
    magnitudes: Magnitudes | None = None
    """Of the traffic profile, for the made-up rows that check it."""

    @property
    def cache_dir(self) -> Path:
        return cache_dir_of(self.settings)

    @property
    def compiled_dir(self) -> Path:
        """For compiled code and its timings, which all models of one graph share."""
        return self.cache_dir / "compiled"

    @property
    def key(self) -> str:
        own = self.settings
        facts = self.identity, self.batching, own.table_dtype, bool(own.shards), own.import_, self.code
        return digest(*facts, self.has_items, self.magnitudes)

    def tuning_note(self, *facts: object) -> str:
        """The name under which the tuner's results are kept. `facts` are what else they depend on, as on a GPU."""
        own = self.settings
        settings = own.threads, own.native, own.backend, own.cuda_graphs, own.precision
        return f"tuning-{digest(*settings, processor(), *facts)}"


def job_for(archive: Path, settings: Settings, batching: Batching = Batching.AUTO) -> PrepareJob:
    with explaining(archive), open_zip(archive) as (file, zipped):
        return PrepareJob(archive, settings, batching, identify(file, zipped).identity, code_digest(settings.import_))


@contextmanager
def explaining(archive: Path | str) -> Iterator[None]:
    """Whatever goes wrong with the model becomes a one-line `LoadError` that names the archive."""
    try:
        yield
    except (ConfigError, Cancelled, EntryMissing):
        raise
    except Exception as error:  # a damaged archive can go wrong in any step, in any way
        known = isinstance(error, SerrateError | MemoryError)
        cause = str(error) if known else f"serrate can't make sense of it ({type(error).__name__}: {error!s:.200})"
        kind = Killed if isinstance(error, Killed) else LoadError
        raise kind(f"can't load {archive}: {' '.join(cause.split()) or 'there is no memory for it'}") from error
