import numpy as np
import pytest

from serrate.core import extension
from serrate.core.vocabulary import Vocabulary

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
