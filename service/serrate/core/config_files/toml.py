"""Reads a config file into a msgspec Struct. Each mistake is a one-line `ConfigError` with its line or key."""

import difflib
import enum
import json
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from serrate.core.text import UNDECODED, as_text
from serrate.errors import ConfigError

T = TypeVar("T", bound=msgspec.Struct)
Key = tuple[str, ...]


def read_toml(path: Path, kind: type[T], newest_format: int = 1) -> T:
    return parse_toml(read_bytes(path), path, kind, newest_format)


def parse_toml(data: bytes, path: Path, kind: type[T], newest_format: int = 1) -> T:
    """Any file may give its `format`, which is 1 if left out. It is checked first, and is no field of `kind`."""
    text = as_text(data, path, strict=False)  # a comment may be in any code page
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        as_text(data, path)  # which may be the cause
        raise ConfigError(f"{path} is not valid TOML: {error}{_line_named_in(error, text)}") from None
    as_text(data, path, strict=bool(UNDECODED.search(json.dumps(document, ensure_ascii=False, default=str))))
    version = document.pop("format", 1)
    if type(version) is not int or version < 1:
        raise mistake(path, ("format",), f"expected a whole number from 1 up, found {version!r:.80}")
    if version > newest_format:
        raise mistake(path, ("format",), f"is {version}, and this serrate reads up to {newest_format}; upgrade serrate")
    value: T = _convert(document, kind, path, (), ("format", *kind.__struct_fields__))
    return value


def convert_table(table: object, kind: type[T], path: Path, key: Key) -> T:
    """One of an array of tables. `key` is what a mistake calls it."""
    value: T = _convert(table, kind, path, key, ("format",))
    return value


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None


def _line_named_in(error: Exception, text: str) -> str:
    """Escaped, since the cause is often invisible: a no-break space, say, in text from a web page."""
    found = re.search(r"at line (\d+),", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return f"; the line is {line!a:.120}" if not line.isascii() or line.startswith("```") else ""


def mistake(path: Path, key: Key, message: str) -> ConfigError:
    return ConfigError(f"{path}: {dotted_key(key)}: {message}")


def dotted_key(key: Key) -> str:
    """As TOML writes it, with whatever can't be printed escaped."""
    return ".".join(part if re.fullmatch(r"[\w-]+", part, re.ASCII) else _quoted(part) for part in key)


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in re.sub(r'["\\]', r"\\\g<0>", text)) + '"'


def did_you_mean(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return f"; did you mean {close[0]!r}?" if close else ""


def _convert(value: Any, kind: Any, path: Path, key: Key, top: Key) -> Any:
    """Tables are walked here, because msgspec's own errors leave out the keys of a dict. `top` are the file's own."""
    is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    if not is_struct and get_origin(kind) is not dict:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            if choices := _choices(kind):
                raise mistake(path, key, f"expected one of {', '.join(choices)}; found {value!r:.80}") from None
            raise mistake(path, key, str(error).replace("Expected", "expected").replace(" | null", "")) from None
    if not isinstance(value, dict):
        raise mistake(path, key, f"expected a table, found {value!r:.80}")
    if not is_struct:
        return {name: _convert(item, get_args(kind)[1], path, (*key, name), top) for name, item in value.items()}
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for name in value:
        if name not in fields and name in top:
            raise mistake(path, (*key, name), "this key is for the whole file: move it above the first [table]")
        if name not in fields:
            raise mistake(path, (*key, name), f"unknown key{did_you_mean(name, fields if key else top)}")
    for name, field in fields.items():
        if field.required and name not in value:
            raise mistake(path, (*key, name), "this key is required")
    return kind(**{name: _convert(item, fields[name].type, path, (*key, name), top) for name, item in value.items()})


def _choices(kind: Any) -> list[str]:
    if isinstance(kind, enum.EnumType):
        return [json.dumps(member.value) for member in list[Any](kind)]
    if get_origin(kind) is Literal:
        return [json.dumps(choice) for choice in get_args(kind)]
    return [choice for member in get_args(kind) for choice in _choices(member)]
