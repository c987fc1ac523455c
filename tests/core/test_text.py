from pathlib import Path

import pytest

from serrate.core.text import as_text
from serrate.errors import ConfigError
from serrate.repository.policy import parse_policy

TEXT = "côte\nação – 5 €\n"  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_names_the_encoding_and_is_no_part_of_the_text(encoding, end):
    assert as_text(("\ufeff" + TEXT.replace("\n", end)).encode(encoding), "f") == TEXT


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("èaj", "cp1252"), ("čaj", "cp1250"), ("да", "cp1251"), ("côte", "mac_roman"), ("東京", "shift_jis")],
)
def test_a_code_page_is_never_guessed_and_the_error_names_the_line(word, encoding):
    with pytest.raises(ConfigError, match=r"f, line 2: this is not UTF-8.* save the file as UTF-8"):
        as_text("é\r".encode() + word.encode(encoding), "f")


def test_utf_16_that_is_cut_short_is_refused():
    with pytest.raises(ConfigError, match="cut short"):
        as_text(TEXT.encode("utf-16")[:-1], "f")


def test_only_a_comment_of_a_toml_file_may_be_in_a_code_page():
    assert parse_policy("# réglé à 7\npin = 7".encode("cp1252"), Path("f")).pin == 7
    for text in ('\npin = "é"', "\né = 1"):
        with pytest.raises(ConfigError, match="line 2: this is not UTF-8"):
            parse_policy(text.encode("cp1252"), Path("f"))
