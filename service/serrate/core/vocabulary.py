"""A vocabulary as one flat hash table, which can be mapped from a file and read by the C++ decoder too.

    header    4 uint64: the number of words, the mask of a home slot, the number of slots, whether words are integers
    offsets   (words + 1,) uint64: where each word starts in the text
    slots     uint32: an id plus 1, or 0. A word lies in the run that starts at its home slot. The last slot is empty.
    text      the words in UTF-8, or each integer's 8 bytes

`service/native/model.h` reads the same layout.
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from serrate.core import extension
from serrate.core.flat import FlatTable

Word: TypeAlias = str | int

DECIMAL = re.compile(r"-?[0-9]{1,20}")
HEXADECIMAL = re.compile(r"(0[xX])?[0-9a-fA-F]{1,16}")
_HEADER_BYTES = 32


def bits_of(value: object) -> int | None:
    """An id's 64 bits as an unsigned number, or None where it is no id."""
    return None if (number := integer_of(value)) is None else number % 2**64


def integer_of(value: object) -> int | None:
    """An id in any spelling, with the sign that it was sent with, or None where it is no id."""
    if isinstance(value, str):
        value = int(value) if DECIMAL.fullmatch(value) else None
    elif isinstance(value, float | np.floating):
        value = int(value) if abs(float(value)) < 2**53 and value == int(value) else None
    elif isinstance(value, np.integer):
        value = int(value)
    return value if type(value) is int and -(2**63) <= value < 2**64 else None


def hex_bits_of(word: str) -> int | None:
    return int(word, 16) if HEXADECIMAL.fullmatch(word) else None


def key_of(word: Word) -> bytes:
    """An integer is its 64 bits, so its signed and unsigned spellings are one word."""
    return word.encode(errors="surrogatepass") if isinstance(word, str) else (word % 2**64).to_bytes(8, "little")


class PackedKeys:
    """Keys in the order of their ids, as flat arrays. As Python objects they would take several times the memory."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._text, self._offsets, hashes = bytearray(), array("Q", [0]), array("Q")
        for key in keys:
            self._text += key
            self._offsets.append(len(self._text))
            hashes.append(xxh64_intdigest(key))
        self._hashes = np.frombuffer(hashes, np.int64)

    def first_repeat(self) -> tuple[int, int] | None:
        """The id of the first key that equals an earlier one, and that one's id."""
        ordered, firsts = np.sort(self._hashes), dict[bytes, int]()
        for at in map(int, np.isin(self._hashes, ordered[1:][ordered[1:] == ordered[:-1]]).nonzero()[0]):
            if (first := firsts.setdefault(bytes(self._text[self._offsets[at] : self._offsets[at + 1]]), at)) != at:
                return at, first
        return None

    def table(self, integers: bool) -> bytes:
        """For keys that are distinct."""
        mask = (1 << (2 * len(self._hashes)).bit_length()) - 1
        slots = self._slots(mask)
        header = np.array([len(self._hashes), mask, len(slots), integers], np.uint64)
        return b"".join([header.data, self._offsets, slots.data, self._text])

    def _slots(self, mask: int) -> NDArray[np.uint32]:
        ids, order = (self._hashes & mask).argsort(kind="stable"), np.arange(len(self._hashes), dtype=np.uint32)
        places = (self._hashes[ids] & mask) - order
        np.maximum.accumulate(places, out=places)
        places += order  # its home, or the slot after the word before it
        slots = np.zeros(int(places.max(initial=mask)) + 2, np.uint32)
        slots[places] = np.add(ids, 1, out=ids)
        return slots


class Vocabulary(FlatTable, Mapping[Word, int]):
    """From strings, or from 64-bit integers, to the ids from 0 up. It copies nothing out of its table."""

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        self._count, self._mask, slots, integers = self.table[:_HEADER_BYTES].cast("Q")
        self.integers = bool(integers)
        slots_at = _HEADER_BYTES + 8 * (self._count + 1)
        text_at = slots_at + 4 * slots
        self._offsets = self.table[_HEADER_BYTES:slots_at].cast("Q")
        self._slots, self._text = self.table[slots_at:text_at].cast("I"), self.table[text_at:]

    @classmethod
    def of(cls, words: Sequence[Word]) -> Self:
        return cls(PackedKeys(map(key_of, words)).table(any(isinstance(word, int) for word in words)))

    def find(self, word: Word) -> int | None:
        key, offsets = key_of(word), self._offsets
        slot = xxh64_intdigest(key) & self._mask
        while after := self._slots[slot]:
            if self._text[offsets[after - 1] : offsets[after]] == key:
                return after - 1
            slot += 1
        return None

    def find_in_any_form(self, word: Word) -> int | None:
        """An exact match comes first. But systems differ in how they encode an accent, and a reader can't see it."""
        found = self.find(word)
        if found is None and isinstance(word, str) and not word.isascii():
            found = self.find(unicodedata.normalize("NFC", word))
            if found is None:
                found = self.find(unicodedata.normalize("NFD", word))
        return found

    def find_all(self, words: Sequence[Word]) -> NDArray[np.int64]:
        """`find_in_any_form` for each, with -1 for None."""
        ids = np.full(len(words), -1) if extension.MISSING else extension.native.find_words(self.table, tuple(words))
        for at in (ids < 0).nonzero()[0].tolist():
            if extension.MISSING or not str(words[at]).isascii():
                ids[at] = -1 if (found := self.find_in_any_form(words[at])) is None else found
        return ids

    def as_integers(self) -> NDArray[np.int64]:
        """All its words, where they are integers."""
        return np.frombuffer(self._text, np.int64, self._count)

    def words(self, ids: NDArray[np.int64]) -> list[Word]:
        if self.integers:
            return list(self.as_integers()[ids].tolist())
        return list(map(self.word, ids.tolist())) if extension.MISSING else extension.native.words_at(self.table, ids)

    def word(self, at: int) -> Word:
        """The one with this id. An integer comes signed."""
        key = self._text[self._offsets[at] : self._offsets[at + 1]]
        return int.from_bytes(key, "little", signed=True) if self.integers else str(key, "utf-8", "surrogatepass")

    def is_start_of(self, other: "Vocabulary") -> bool:
        """Whether it is what `other` would be if its file were cut short, perhaps within a word."""
        whole = self._count - 1
        if not 0 <= whole < len(other) or self._offsets[: whole + 1] != other._offsets[: whole + 1]:
            return False
        end, own, others = self._offsets[whole], str(self.word(whole)), str(other.word(whole))
        is_shorter = len(self) < len(other) or own != others
        return is_shorter and self._text[:end] == other._text[:end] and others.startswith(own)

    def __getitem__(self, word: Word) -> int:
        if (found := self.find(word)) is None:
            raise KeyError(word)
        return found

    def __iter__(self) -> Iterator[Word]:
        return map(self.word, range(self._count))

    def __len__(self) -> int:
        return self._count
