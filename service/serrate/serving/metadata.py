"""The Open Inference Protocol's metadata, for HTTP and gRPC alike."""

from typing import Any

from serrate import __version__
from serrate.serving.catalogue import Catalogue

SERVER = {"name": "serrate", "version": __version__, "extensions": ["binary_tensor_data"]}


def metadata_of(catalogue: Catalogue, name: str | None, version: str | None = None) -> dict[str, Any]:
    model = catalogue.resolve(name, version)
    return {
        "name": model.name,
        "versions": [version] if version else [each.version for each in catalogue if each.name == model.name],
        "platform": "pytorch_export",
        "inputs": model.tensors.listed_inputs(),
        "outputs": model.tensors.listed_outputs(),
        "properties": model.tensors.spellings(),
    }
