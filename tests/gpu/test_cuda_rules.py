"""Where CUDA differs from the CPU."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn

from serrate.compiler import inductor as compiling
from serrate.core.host import release_memory
from serrate.core.settings import Settings
from serrate.engine import device as devices
from serrate.engine.backends.eager import DeviceCopies, module_on
from serrate.engine.precision import TOLERANCES
from serrate.errors import LoadError
from serrate.graph.nodes import aten
from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.matrices import Matrix
from serrate.repository import follower
from tests.exports import Model, assert_close, flat, load, save, score, starts

pytestmark = pytest.mark.gpu

ON_A_GPU = {"device": "cuda", "import_": tuple({"tests.gpu.stand_in"} & sys.modules.keys())}
BAGS = [[1, 2], [], [7], [3, 3, 4]]


@pytest.fixture
def api(gpu):
    return torch.get_device_module(gpu)


def with_a_table(folder, dtype=torch.float32):
    """A model whose table has 4 MB in float32, and its archive."""
    torch.manual_seed(0)
    model = Model(
        lambda m, f_values, f_offsets: m.head(m.bag(f_values, f_offsets).float()),
        bag=nn.EmbeddingBag(125_000, 8, mode="mean", dtype=dtype),
        head=nn.Linear(8, 1),
    )
    return model, save(folder / "model.pt2", model, {"f_values": flat(BAGS), "f_offsets": starts(BAGS)})


def test_weights_go_up_in_chunks_and_are_complete_for_any_stream(gpu, api, monkeypatch):
    monkeypatch.setattr(devices, "_CHUNK_BYTES", 1000)
    copies, square = DeviceCopies(gpu), torch.arange(1600.0).view(40, 40)
    for weight in (square, square.t(), square[0], square.bfloat16()):
        copy = copies.of(weight)
        with api.stream(api.Stream(gpu, priority=-1)):
            assert torch.equal(copy.cpu(), weight)
        assert copies.of(weight) is copy


def test_another_threads_capture_survives_an_upload_and_the_check_for_a_fault(gpu, api):
    ones, graph, found = devices.upload(torch.ones(4), gpu), api.CUDAGraph(), []
    other = threading.Thread(target=lambda: found.extend([devices.is_lost(gpu), devices.upload(torch.ones(2), gpu)]))
    with api.stream(api.Stream(gpu, priority=-1)), torch.inference_mode():  # as every capture of an engine's is
        twos = ones + ones
        graph.capture_begin(api.graph_pool_handle(), capture_error_mode="thread_local")
        other.start()
        other.join()
        fours = twos + twos
        graph.capture_end()
        graph.replay()
        assert fours.cpu().tolist() == [4.0] * 4
    assert (found[0], found[1].cpu().tolist()) == (False, [1.0, 1.0])


def test_setting_up_makes_the_gpu_current_and_turns_off_tf32(gpu, api, monkeypatch):
    monkeypatch.setattr(api, "set_device", (current := []).append)
    torch.backends.cuda.matmul.allow_tf32 = True  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE does
    devices.set_up("cuda", None, ())
    assert (current, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == ([gpu], False, False)


def test_releasing_memory_empties_the_gpus_cache_while_no_capture_can_run(api, monkeypatch):
    locked = []
    monkeypatch.setattr(api, "empty_cache", lambda: locked.append(devices.CAPTURE_LOCK.locked()))
    release_memory()
    assert locked == [True]


@pytest.mark.parametrize(("held_as", "width"), [("int8", 5), ("int4", 6)])
def test_a_quantised_table_may_have_any_width(gpu, held_as, width):
    packed = FORMATS[held_as].pack(torch.linspace(-1, 1, 8 * width).view(8, width))
    matrix = Matrix(devices.upload(packed, gpu), SimpleNamespace(format=held_as, dtype="float32"))
    offsets = torch.tensor([0, 2, 2, 3, 6])
    pooled = matrix.pool(flat(BAGS).to(gpu), offsets.to(gpu), None, "sum")
    assert_close(pooled.cpu(), torch.stack([FORMATS[held_as].decode(packed)[bag].sum(0) for bag in BAGS]))


def test_an_operand_that_torch_reads_on_the_host_is_fetched(gpu):
    graph = fx.Graph()
    operands = graph.placeholder("values"), graph.placeholder("cuts")
    graph.output(graph.call_function(aten.tensor_split.tensor_indices_or_sections, operands))
    parts = module_on(graph, gpu)(torch.arange(5).to(gpu), torch.tensor([1, 3]).to(gpu))
    assert [part.cpu().tolist() for part in parts] == [[0], [1, 2], [3, 4]]


def test_a_float16_mean_may_round_another_way_than_on_the_cpu(tmp_path):
    model, path = with_a_table(tmp_path, torch.float16)
    served = load(path, **ON_A_GPU)
    assert served.opened.tolerance > 4 * torch.finfo(torch.float16).eps
    assert_close(score(served, {"inputs": {"f": BAGS}})[0]["output"], model(flat(BAGS), starts(BAGS)), 5e-3)


def test_room_is_measured_on_the_gpu_for_a_version_and_for_the_compiler(tmp_path, api, monkeypatch):
    path = with_a_table(tmp_path)[1]
    monkeypatch.setattr(api, "mem_get_info", lambda _: (258_000_000, 16 << 30))
    served = load(path, **ON_A_GPU)
    assert served.report.where.endswith("and 4 MB of tables on the host")
    assert served.report.unfused_bytes == 9 * 4  # the head
    with monkeypatch.context() as full, pytest.raises(LoadError, match=r"need 36 B on .*room for 10 B"):  # noqa: PT012
        full.setattr(api, "mem_get_info", lambda _: (256_000_010, 16 << 30))
        load(path, **ON_A_GPU)
    monkeypatch.setattr(compiling, "missing_tools", lambda _: None)
    monkeypatch.setattr(compiling, "usable_memory", lambda: 1 << 40)
    assert str(served.opened.device) in compiling.Compilation(*served).obstacle()


def test_weights_on_a_gpu_take_no_room_on_the_host(monkeypatch):
    monkeypatch.setattr(follower, "usable_memory", lambda: 16 << 30)
    on_gpu, *on_host = (
        follower.room_for_weights(Settings(**settings))
        for settings in ({"device": "cuda:0"}, {"device": "cpu"}, {"device": "cuda:0", "tables_on_host": True})
    )
    assert on_gpu > 20 << 30 > max(on_host)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_a_lower_precision_scores_inputs_far_beyond_float16s_range(tmp_path, precision):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128, bias=False), nn.ReLU())
    model, x = Model(lambda m, x: m.layers(x), layers=layers), torch.randn(6, 128)
    layers[0].weight.data[:, :2] *= torch.tensor(
        [1e-12, 0]
    )  # for a time in milliseconds, and a feature that it ignores
    served = load(save(tmp_path / "model.pt2", model, {"x": x}), backend="eager", precision=precision, **ON_A_GPU)
    assert all(precision in str(route.stages) for route in served.report.routes)
    assert float(served.report.warnings[-1].split()[-1]) < TOLERANCES[precision]  # the measured difference
    x = x * torch.tensor([1, 1e5, 1e20, 1e-9, 0, 1])[:, None]
    x[5, :2] = 1.7e12
    found, expected = torch.tensor(score(served, {"inputs": {"x": x.tolist()}})[0]["output"]), model(x).detach()
    assert ((found - expected).abs().amax(1) <= TOLERANCES[precision] * expected.amax(1)).all()
