"""The Open Inference Protocol's metadata, for HTTP and gRPC alike."""

from typing import Any

from serrate import __version__
from serrate.serving.catalogue import Catalogue
from serrate.serving.description import stage_versions
from serrate.serving.pipelines import PipelineModel
from serrate.wire.feed_schema import FeedSchema

SERVER = {"name": "serrate", "version": __version__, "extensions": ["binary_tensor_data"]}


def metadata_of(catalogue: Catalogue, name: str | None, version: str | None = None) -> dict[str, Any]:
    """A pipeline has the user's tensors as inputs, and its last stage's outputs with the items' keys."""
    model = catalogue.resolve(name, version)
    tensors = FeedSchema(stage_versions(model)) if isinstance(model, PipelineModel) else model.tensors
    return {
        "name": model.name,
        "versions": [version] if version else [each.version for each in catalogue if each.name == model.name],
        "platform": "ensemble" if model.info.stages else "pytorch_export",
        "inputs": tensors.listed_inputs(),
        "outputs": tensors.listed_outputs(),
        "properties": tensors.spellings(),
    }
