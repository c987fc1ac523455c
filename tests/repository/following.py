"""A model in this process that follows its files with no reload, as a worker does."""

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache, cache_dir_of
from serrate.repository.applying import Applier
from serrate.repository.layout import scan
from serrate.repository.sources.disk import DiskSource
from serrate.repository.steps import build_here
from serrate.serving.local import LocalModel, Predictor
from serrate.serving.opening import open_here


class Following:
    def __init__(self, archive, settings):
        self._archive, self._settings, self._cache = archive, settings, Cache(cache_dir_of(settings))
        self.info, loaded, self._updates = open_here(archive, settings)
        self.engine = loaded.engine

    @property
    def revision(self):
        return self._updates.revision

    @property
    def model(self):
        return LocalModel(self.info, self.engine, self._settings)

    def predict(self, **request):
        return Predictor(self.model).predict(**request)

    def rebuild(self):
        """To the revision that a restart would make of the files."""
        self._move_to(build_here(self._archive, self._settings, self._cache))

    def apply_deltas(self):
        """Over those that it has. Gives why one is broken, if one is."""
        return self.follow(self.revision).broken

    def follow(self, base):
        """To that revision's files, under the deltas that are there now."""
        source = DiskSource(self._archive)
        (model,) = scan(source, {}).values()
        applier = Applier(source, base, self._cache, Preparer(self._settings, in_process=True))
        finished = applier.finish(model.versions["1"].deltas, self.revision, only_add=False)
        self._move_to(finished.revision)
        return finished

    def _move_to(self, revision):
        self._updates.commit(self._updates.stage(revision), lambda change: change())
        self.info = self._updates.shown_in(self.info)
