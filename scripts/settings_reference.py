"""Rewrites the table at the end of docs/reference/configuration.md from the settings."""

from dataclasses import Field, fields
from enum import EnumType
from pathlib import Path
from typing import Any

from serrate.core.settings import Settings, flag_of

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/configuration.md"
HEAD = "| flag | default | takes | meaning |\n|---|---|---|---|\n"


def updated(page: str) -> str:
    return page.partition(HEAD)[0] + HEAD + "".join(map(line, fields(Settings)))


def line(setting: Field[Any]) -> str:
    default = "" if setting.default in (None, ()) else f"`{str(setting.default).lower()}`"
    return f"| `{flag_of(setting.name)}` | {default} | {takes(setting)} | {setting.metadata['help']} |\n"


def takes(setting: Field[Any]) -> str:
    least, most = setting.metadata["least"], setting.metadata["most"]
    if least is not None:
        return f"{least} or more" if most is None else f"{least} to {most:,.0f}"
    if isinstance(setting.type, EnumType):
        return ", ".join(setting.type)
    return {bool: "true, false", bool | None: "true, false", Path | None: "a path"}.get(setting.type, "text")


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
