"""The real tritonclient against real exports, with the protocol's own schema as the judge of the responses."""

import jsonschema
import numpy as np
import pytest
import tritonclient.http as triton
import yaml
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from tests.servers import serving
from tests.shared import shared, shared_export

EXPORTS = ["movielens", "ir_weighted_mean", "jagged_output"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name in EXPORTS:
        (folder / f"{name}.pt2").symlink_to(shared_export(name)[0])
    with serving(folder, "--workers", 1) as server:
        server.wait_for(lambda: len(server.client.get("/models").json()["models"]) == len(EXPORTS))
        yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


@pytest.fixture(scope="module")
def validate():
    components = yaml.safe_load(shared("oip", "open_inference_rest.yaml").read_text())["components"]
    return lambda name, document: jsonschema.Draft4Validator(
        {"$ref": f"#/components/schemas/{name}", "components": components}
    ).validate(document)


def tensor(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def tensors_of(rows, metadata, binary=True):
    return [tensor(name, array, binary) for name, array in arrays_of(rows, metadata).items()]


def arrays_of(rows, metadata):
    """Every tensor that the metadata lists, in the datatype that it gives."""
    columns = {}
    for name in rows[0]:
        columns[name] = [row[name] for row in rows]
        if name in metadata["properties"]:
            bags = [cell if isinstance(cell, dict) else {"values": cell} for cell in columns[name]]
            columns[f"{name}_lengths"] = [len(bag["values"]) for bag in bags]
            columns |= {f"{name}_{part}": [item for bag in bags for item in bag[part]] for part in bags[0]}
    return {
        each["name"]: np.array(columns[each["name"]], triton_to_np_dtype(each["datatype"]))
        for each in metadata["inputs"]
    }


def assert_scores(result, outputs, tolerance):
    for name, expected in outputs.items():
        if result.get_output(name) is None:
            assert result.as_numpy(f"{name}_lengths").tolist() == list(map(len, expected))
            name, expected = f"{name}_values", [item for row in expected for item in row]
        found = result.as_numpy(name)
        assert len(found) == len(expected)
        if expected:
            np.testing.assert_allclose(found, np.array(expected, float), tolerance, tolerance)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("name", EXPORTS)
def test_tritonclient_gets_the_eager_models_scores_in_valid_responses(client, validate, name, binary):
    spec, metadata = shared_export(name)[1], client.get_model_metadata(name)
    validate("metadata_model_response", metadata)
    outputs = None if binary else [triton.InferRequestedOutput(each["name"], False) for each in metadata["outputs"]]
    for case in spec["cases"]:
        result = client.infer(name, tensors_of(case["instances"], metadata, binary), "", outputs, case["name"])
        assert_scores(result, case["outputs"], spec["tolerance"])
        response = result.get_response()
        assert (response["model_name"], response["model_version"], response["id"]) == (name, "1", case["name"])
        for output, listed in zip(response["outputs"], metadata["outputs"], strict=True):
            assert listed == {
                "name": output["name"],
                "datatype": output["datatype"],
                "shape": [-1, *output["shape"][1:]],
            }
            assert ("data" not in output) == binary
            if binary:  # the schema predates the extension, and requires `data`
                output["data"] = result.as_numpy(output["name"]).tolist()
        validate("inference_response", response)


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_a_compressed_request_to_one_version_gets_the_one_output_that_it_asks_for(client, compression):
    name, spec = "ir_weighted_mean", shared_export("ir_weighted_mean")[1]
    case = spec["cases"][0]
    result = client.infer(
        name,
        tensors_of(case["instances"], client.get_model_metadata(name, "1")),
        model_version="1",
        outputs=[triton.InferRequestedOutput("watch")],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["watch"]
    assert_scores(result, {"watch": case["outputs"]["watch"]}, spec["tolerance"])


def test_tritonclient_reads_health_and_server_metadata(client, server, validate):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("movielens")
    assert client.is_model_ready("movielens", "1")
    assert not client.is_model_ready("movielens", "2")
    assert not client.is_model_ready("other")
    metadata = client.get_server_metadata()
    validate("metadata_server_response", metadata)
    assert metadata == server.client.get("/v2/").json()
    assert metadata["extensions"] == ["binary_tensor_data"]


def test_tritonclient_shows_an_error_that_names_the_tensor(client, server, validate):
    dense = [tensor("activity", np.zeros((2, 3), np.float32)), tensor("year", np.zeros((2, 1), np.float32))]
    with pytest.raises(InferenceServerException, match=r"\[422\] movie\[1\]: id 9742 is outside feature 'movie'"):
        client.infer("movielens", [*dense, tensor("movie", np.array([b"1", b"9742"], object))])
    accept = {"Accept": "application/msgpack"}
    validate("inference_error_response", server.client.post("/v2/models/movielens/infer", headers=accept).json())
    validate("metadata_model_error_response", server.client.get("/v2/models/other", headers=accept).json())
