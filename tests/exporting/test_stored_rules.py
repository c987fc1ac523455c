"""Feature rules that travel in the archive."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import serrate
from serrate.core.settings import Settings
from serrate.serving.opening import open_here
from tests import exports

pytestmark = pytest.mark.slow

RULES = '[features.word]\nvocabulary = "../words/été.txt"\n[features.price]\ndefault = 0.5\n'
EXAMPLE = {"word": torch.tensor([0, 1]), "price": torch.ones(2)}


@pytest.fixture(scope="module")
def model():
    table = torch.nn.Embedding.from_pretrained(torch.tensor([[10.0], [20.0], [30.0]]))
    return exports.Model(lambda m, word, price: m.table(word).squeeze(1) + price, table=table)


def write_rules(folder, rules=RULES, words="a\nb\nc\n", encoding="utf-8"):
    for name, text in (("rules/model.toml", rules), ("words/été.txt", words)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding)
    return folder / "rules/model.toml"


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    training = tmp_path_factory.mktemp("training")
    rules = write_rules(training, words="a\r\nb\r\nc\r\n", encoding="utf-16")
    path = serrate.export(model, EXAMPLE, tmp_path_factory.mktemp("built") / "model.pt2", features=rules)
    shutil.rmtree(training)
    return path


@pytest.fixture
def archive(exported, tmp_path):
    (tmp_path / "rules").mkdir()
    return Path(shutil.copy2(exported, tmp_path / "rules/model.pt2"))


def score(archive, word):
    with serrate.load(archive, device="cpu") as predictor:
        return predictor.predict(instances=[{"word": word}])["output"].item()


def origin(archive):
    return open_here(archive, Settings(device="cpu")).info.rules_origin


def test_the_archive_alone_takes_raw_features(archive):
    assert score(archive, "c") == 30.5
    assert origin(archive) == "stored in the archive"


def test_torch_still_opens_it(archive, model):
    assert torch.equal(torch.export.load(archive).module()(*EXAMPLE.values()), model(**EXAMPLE))


def test_a_file_beside_the_archive_wins_and_is_known_to_differ(archive, tmp_path):
    write_rules(tmp_path, words="a\r\nb\r\nc\r\n", encoding="utf-16")
    assert "the same as those" in origin(archive)
    write_rules(tmp_path, words="c\nb\na\n", encoding="utf-16")
    assert "in place of the different ones" in origin(archive)
    assert score(archive, "c") == 10.5


@pytest.mark.parametrize(
    ("rules", "words", "said"),
    [
        (RULES, "a\nb\nc\nd\n", "4 words, for 3 ids"),
        (RULES, "a\na\n", "été.txt, line 2"),
        (RULES.replace("été", "none"), "a\n", "none.txt: No such file"),
        (RULES.replace("price", "prize"), "a\n", "did you mean 'price'"),
        ("[features", "a\n", "not valid TOML"),
    ],
)
def test_rules_that_do_not_fit_leave_the_target_as_it_was(model, tmp_path, rules, words, said):
    (target := tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(serrate.ExportError, match=said):
        serrate.export(model, EXAMPLE, target, features=write_rules(tmp_path, rules, words))
    assert target.read_text() == "earlier"


def test_export_warns_of_a_stale_file_that_would_win(model, tmp_path):
    (tmp_path / "ranker.toml").write_text("")
    with pytest.warns(serrate.ExportWarning, match=r"ranker\.toml lies beside"):
        serrate.export(model, EXAMPLE, tmp_path / "ranker.pt2", features=write_rules(tmp_path))


@pytest.mark.parametrize(
    ("manifest", "said"),
    [(b'{"format": 2, "files": {}}', "upgrade serrate"), (b'{"format": 1}', "not stored"), (b"[", "damaged")],
)
def test_stored_rules_that_cannot_be_read_stop_the_load(exported, tmp_path, manifest, said):
    with zipfile.ZipFile(exported) as source, zipfile.ZipFile(tmp_path / "model.pt2", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, manifest if name.endswith("config/manifest.json") else source.read(name))
    with pytest.raises(serrate.ConfigError, match=said):
        serrate.load(tmp_path / "model.pt2")
