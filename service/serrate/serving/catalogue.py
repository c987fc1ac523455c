"""Which models are being served, and which of them a request means."""

from collections.abc import Iterator

from serrate.errors import ModelNotFound, NotReady
from serrate.serving.model import Model
from serrate.telemetry.metrics import RequestMetrics, Snapshot


class Catalogue:
    """The first model added is the default, and a model's last version added is its default version."""

    def __init__(self) -> None:
        self._models: dict[str, dict[str, Model]] = {}
        self.draining = False
        self.unrouted = RequestMetrics()
        """Counts the requests that reached no model."""

    def __iter__(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())

    def add(self, model: Model) -> None:
        self._models.setdefault(model.name, {})[model.version] = model

    def resolve(self, name: str | None = None, version: str | None = None) -> Model:
        self._require_open()
        versions = next(iter(self._models.values())) if name is None else self._models.get(name)
        if versions is None:
            raise ModelNotFound(f"there is no model {name!r:.80}; this server has {', '.join(self._models)}")
        model = next(reversed(versions.values())) if version is None else versions.get(version)
        if model is None:
            raise ModelNotFound(f"the model has no version {version!r:.80}; it has {', '.join(versions)}")
        return model

    def require_ready(self) -> None:
        """Raises `NotReady`, with the reason, unless every model can score."""
        self._require_open()
        for model in self:
            if model.scheduler.fault:
                raise NotReady(model.scheduler.fault)

    def snapshot(self) -> Snapshot:
        snapshot = self.unrouted.snapshot()
        for model in self:
            snapshot |= model.metrics.snapshot()
        return snapshot

    def close(self) -> None:
        for model in self:
            model.scheduler.close()

    def _require_open(self) -> None:
        if self.draining:
            raise NotReady("the server is shutting down")
        if not self._models:
            raise NotReady("the model is still loading")
