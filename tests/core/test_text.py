import pytest

from serrate.core.text import as_text
from serrate.errors import ConfigError

TEXT = "côte\nação – 5 €\n"  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_names_the_encoding_and_is_no_part_of_the_text(encoding, end, caplog):
    assert as_text(("\ufeff" + TEXT.replace("\n", end)).encode(encoding), "f", has_words=True) == TEXT
    assert not caplog.messages


def test_windows_1252_is_read_with_a_warning_that_shows_a_word(caplog):
    assert as_text(TEXT.encode("cp1252"), "f", has_words=True) == TEXT
    assert ["'côte'" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "data",
    [
        "é\n".encode("cp1252") + "é".encode(),
        "a\nМир".encode("cp1251"),  # noqa: RUF001
        "a\n東京".encode("shift_jis"),
        "a\n北京".encode("gbk"),
    ],
)
def test_what_windows_1252_would_garble_is_refused_with_its_line(data):
    with pytest.raises(ConfigError, match=r"f, line 2: .* save it as UTF-8"):
        as_text(data, "f")


def test_utf_16_that_is_cut_short_is_refused():
    with pytest.raises(ConfigError, match="cut short"):
        as_text(TEXT.encode("utf-16")[:-1], "f")
