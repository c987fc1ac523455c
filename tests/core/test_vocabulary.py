import numpy as np
import pytest

from serrate.core import extension
from serrate.core.config_files.source import ConfigSource
from serrate.core.config_files.vocabularies import read_vocabulary
from serrate.core.vocabulary import PackedKeys, Vocabulary
from serrate.errors import ConfigError

STRINGS = [f"sku-{number}" for number in range(600)] + ["", "caf\u00e9", "the\u0301", "\ud83d", "\0" * 8]
INTEGERS = [*range(-300, 300), 2**63 - 1, -(2**63)]


@pytest.fixture(params=[extension.MISSING, "it is turned off"], autouse=True)
def _with_and_without_the_extension(request, monkeypatch):
    monkeypatch.setattr(extension, "MISSING", request.param)


@pytest.mark.parametrize(("words", "unknown"), [(STRINGS, ["sku", "\u00e9", "\udc00"]), (INTEGERS, [300, 2**62])])
def test_many_words_become_their_ids_and_come_back(words, unknown):
    vocabulary, ids = Vocabulary.of(words), np.random.default_rng(0).permutation(len(words))
    assert vocabulary.words(ids) == [words[at] for at in ids]
    assert vocabulary.find_all(unknown + [words[at] for at in ids]).tolist() == [-1] * len(unknown) + ids.tolist()
    assert (vocabulary.words(ids[:0]), vocabulary.find_all([]).tolist()) == ([], [])


def test_a_word_is_found_in_any_form():
    assert Vocabulary.of(STRINGS).find_all(["cafe\u0301", "th\u00e9"]).tolist() == [601, 602]
    assert Vocabulary.of(INTEGERS).find_all([2**64 - 1, 2**63]).tolist() == [299, 601]


def test_the_first_repeat_is_the_earliest_second_occurrence():
    assert PackedKeys([b"a", b"b", b"", b"b", b"a"]).first_repeat() == (3, 1)
    assert PackedKeys([b"ab", b"a", b"b"]).first_repeat() is PackedKeys([]).first_repeat() is None


@pytest.mark.parametrize("ending", ["\n", " \r\n"])
def test_a_file_of_many_chunks_keeps_every_word_on_its_line(tmp_path, ending):
    words = [f"word-{number}" for number in range(30_000)]
    source = ConfigSource(tmp_path / "model.toml", b"")
    (tmp_path / "words.txt").write_text(ending.join([*words, ""]))
    assert list(read_vocabulary(source, "words.txt", None)) == words
    (tmp_path / "words.txt").write_text(ending.join([*words, "word-20000", ""]))
    with pytest.raises(ConfigError, match="line 30001: 'word-20000' is also on line 20001"):
        read_vocabulary(source, "words.txt", None)
