"""The real `tritonclient.grpc` against real exports."""

import sys

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.server.grpc.calls import OPTIONS
from tests.server.http.test_tritonclient import EXPORTS, arrays_of, assert_scores
from tests.servers import serving
from tests.shared import shared_export

pytestmark = pytest.mark.slow

NAMES = [*EXPORTS, "ir_dlrm"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name in NAMES:
        (folder / f"{name}.pt2").symlink_to(shared_export(name)[0])
    with serving(folder, "--workers", 1, "--grpc-port", 0, command=(sys.executable, "-m", "serrate")) as server:
        server.wait_for(lambda: len(server.client.get("/models").json()["models"]) == len(NAMES))
        yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc_address, channel_args=OPTIONS) as client:
        yield client


def tensors(arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@pytest.mark.parametrize("name", NAMES)
def test_tritonclient_gets_the_eager_models_scores(server, client, name):
    assert client.is_model_ready(name)
    spec, metadata = shared_export(name)[1], server.client.get(f"/v2/models/{name}").json()
    for case in spec["cases"]:
        result = client.infer(name, tensors(arrays_of(case["instances"], metadata)), client_timeout=60)
        assert_scores(result, case["outputs"], spec["tolerance"])


def test_tritonclient_gets_the_status_and_a_message_that_names_the_tensor(client):
    arrays = {"activity": np.zeros((2, 3), np.float32), "year": np.zeros((2, 1), np.float32)}
    inputs = tensors(arrays | {"movie": np.array([b"1", b"9742"], object)})
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT\] movie\[1\]: id 9742 is outside"):
        client.infer("movielens", inputs)
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND\] there is no model 'other'"):
        client.infer("other", inputs)
