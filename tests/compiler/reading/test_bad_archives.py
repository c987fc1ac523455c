"""Each bad file gets one line that says what it is and what to do, and nothing in it runs."""

import json
import pickle
import sys
import warnings
import zipfile

import pytest
import torch
from torch import nn

from serrate.errors import ConfigError, LoadError
from tests.exports import Model, assert_close, load, save, score

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Planted:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(scope="module")
def eager():
    return Model(lambda m, x: m.head(x).relu(), head=nn.Linear(3, 2))


@pytest.fixture(scope="module")
def good(tmp_path_factory, eager):
    return save(tmp_path_factory.mktemp("good") / "model.pt2", eager, {"x": torch.ones(4, 3)})


@pytest.fixture
def marker(tmp_path):
    """Planted code makes this file."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def edited(good, tmp_path):
    """A copy of the good archive in which an entry is replaced by bytes, or its JSON changed by a function."""

    def edit(changes, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(good) as old, zipfile.ZipFile(tmp_path / "edited.pt2", "w", compression) as new:
            for name in old.namelist():
                change = changes.get(name.partition("/")[2], old.read(name))
                if callable(change):
                    document = json.loads(old.read(name))
                    change(document)
                    change = json.dumps(document)
                new.writestr(name, change)
        return tmp_path / "edited.pt2"

    return edit


def refusal(path):
    with pytest.raises(LoadError) as caught:
        load(path, device="cpu")
    assert "\n" not in str(caught.value)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def assert_serves(path, eager, **options):
    found = score(load(path, device="cpu", **options), {"inputs": {"x": [[1, 2, 3]]}})
    assert_close(found[0]["output"], eager(torch.tensor([[1.0, 2, 3]])))


def nodes(document):
    return document["graph_module"]["graph"]["nodes"]


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch can't make TorchScript")
def test_torchscript_is_named_for_what_it_is(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(nn.Linear(2, 2)), str(path := tmp_path / "model.pt2"))
    assert "TorchScript" in refusal(path)


def test_files_that_are_no_export_are_named_for_what_they_are(tmp_path, good, marker):
    path = tmp_path / "model.pt2"
    assert "No such file" in refusal(path)
    for content, words in [
        (good.read_bytes()[:-200], "cut short"),
        (b"", "cut short"),
        (b"hello", "not a torch.export archive"),
        (pickle.dumps(Planted(marker)), "a pickle"),
    ]:
        path.write_bytes(content)
        assert words in refusal(path)
    torch.save({"weight": Planted(marker)}, path)
    assert "torch.save checkpoint" in refusal(path)
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("model/archive_format", "pt2")
        package.writestr("model/data/aotinductor/model/abc.wrapper.so", b"\x7fELF")
    assert "AOTInductor" in refusal(path)


def test_a_flipped_bit_in_a_weight_is_found(tmp_path, good, eager):
    weight = eager.head.weight.detach().numpy().tobytes()
    (tmp_path / "model.pt2").write_bytes(good.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    assert "damaged" in refusal(tmp_path / "model.pt2")


def test_an_archive_is_judged_by_its_schema_and_not_by_its_torch(edited, eager):
    newer = {"torch_version": "9.0.0", "schema_version": {"major": 8, "minor": 99}, "unheard_of": 1}
    assert_serves(edited({GRAPH: lambda document: document.update(newer)}, zipfile.ZIP_DEFLATED), eager)
    too_new = edited({GRAPH: lambda document: document.update(schema_version={"major": 9, "minor": 0}, graph_module=0)})
    assert "upgrade serrate" in refusal(too_new)


def test_meta_device_weights_are_refused(tmp_path):
    model = Model(lambda m, x: m.head(x), head=nn.Linear(3, 2, device="meta"))
    path = save(tmp_path / "model.pt2", model, {"x": torch.ones(4, 3, device="meta")})
    assert "meta-device" in refusal(path)


def test_an_export_from_a_gpu_loads_on_the_cpu(edited, good, eager):
    with zipfile.ZipFile(good) as archive:
        texts = {name: archive.read(f"model/{name}") for name in (GRAPH, WEIGHTS)}
    on_gpu = {name: text.replace(b'"cpu", "index": null', b'"cuda", "index": 3') for name, text in texts.items()}
    assert all(on_gpu[name] != texts[name] for name in texts)
    assert_serves(edited(on_gpu), eager)


def test_a_pickled_weight_is_refused(edited, marker):
    def mark(document):
        document["config"]["head.weight"]["use_pickle"] = True

    assert "is a pickle" in refusal(edited({WEIGHTS: mark, "data/weights/weight_0": pickle.dumps(Planted(marker))}))


def test_sample_inputs_and_guard_code_are_never_run(edited, marker, eager):
    def plant(document):
        document["guards_code"] = [f"open({str(marker)!r}, 'w')"]

    assert_serves(edited({GRAPH: plant, "data/sample_inputs/model.pt": pickle.dumps(Planted(marker))}), eager)


def test_code_in_a_shape_expression_is_refused(edited, marker):
    def plant(document):
        size = document["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]
        size["as_expr"]["expr_str"] = f"open({str(marker)!r}, 'w')"

    assert "stands where a size should" in refusal(edited({GRAPH: plant}))


def test_code_in_a_keyword_or_a_number_never_reaches_the_generated_source(edited, marker):
    code = f"open({str(marker)!r}, 'w')"
    keyword = {"name": f"a={code}, b", "arg": {"as_int": 1}, "kind": 2}
    assert "no such argument" in refusal(edited({GRAPH: lambda document: nodes(document)[1]["inputs"].append(keyword)}))
    number = {"arg": {"as_int": code}}
    assert "Expected `int`" in refusal(edited({GRAPH: lambda document: nodes(document)[1]["inputs"][0].update(number)}))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("torch.ops.fbgemm.unheard_of.default", "'fbgemm::unheard_of', which serrate does not run: install fbgemm-gpu"),
        ("torch.ops.mine.twice.default", "'mine::twice', which serrate does not run: install the package"),
        ("torch.ops.torchrec.ir_unheard_of.default", "'torchrec::ir_unheard_of'"),
        ("torch.ops.aten.from_file.default", "'aten::from_file'"),
        ("torch.ops.aten.save.default", "'aten::save'"),
        ("torch.load", "'torch.load'"),
        ("_operator.attrgetter", "'_operator.attrgetter'"),
    ],
)
def test_an_unknown_or_unsafe_operator_is_refused_by_name(edited, target, words):
    assert words in refusal(edited({GRAPH: lambda document: nodes(document)[1].update(target=target)}))


def test_an_imported_module_supplies_an_operator(edited, eager, tmp_path, monkeypatch):
    (tmp_path / "own_operators.py").write_text(
        "import torch\n"
        "library = torch.library.Library('own', 'DEF')\n"
        "library.define('positive(Tensor self) -> Tensor')\n"
        "library.impl('positive', lambda x: x.clamp(min=0), 'CompositeExplicitAutograd')\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    path = edited({GRAPH: lambda document: nodes(document)[1].update(target="torch.ops.own.positive.default")})
    assert "--import" in refusal(path)
    assert_serves(path, eager, import_=("own_operators",))
    with pytest.raises(ConfigError, match="can't import 'no_such_module'"):
        load(path, import_=("no_such_module",))


def test_an_archive_without_checksums_is_served(good, eager, tmp_path):
    path = tmp_path / "unchecked.pt2"
    writer = torch._C.PyTorchFileWriter(str(path), False, 64)
    with zipfile.ZipFile(good) as old:
        for name in old.namelist():
            if not name.endswith(("version", "byteorder", "serialization_id")):  # the writer adds these
                writer.write_record(name.partition("/")[2], old.read(name), old.getinfo(name).file_size)
    writer.write_end_of_file()
    with zipfile.ZipFile(path) as new:
        assert not any(entry.CRC for entry in new.infolist())
    assert_serves(path, eager)
