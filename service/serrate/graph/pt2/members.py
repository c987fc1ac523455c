"""serrate's own files in an archive. They lie in a folder of the zip that torch never reads, and may hold any bytes."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from serrate.errors import LoadError
from serrate.graph.pt2.container import OWN_FOLDER, open_zip

MANIFEST = "archive.json"
FORMAT = 3
"""Archives of format 1 have no manifest, and only they take deltas that name no weights.

Only one with limits on its requests is of format 3, so that a server that would not enforce them refuses it.
"""


def mark_as_exported(archive: Path, has_limits: bool = False) -> None:
    add_members(archive, {MANIFEST: json.dumps({"format": FORMAT if has_limits else 2}).encode()})


def format_of(zipped: zipfile.ZipFile) -> int:
    """Raises `LoadError` for one that is too new."""
    found: int = json.loads(members_of(zipped, MANIFEST).get(MANIFEST, b'{"format": 1}'))["format"]
    if found > FORMAT:
        raise LoadError(f"it is in format {found}, and this serrate reads up to {FORMAT}; upgrade serrate")
    return found


def add_members(archive: Path, members: Mapping[str, bytes]) -> None:
    """Appends them in place, so the weights stay where they are. For a draft that nobody reads yet."""
    with zipfile.ZipFile(archive, "a") as zipped:
        root = zipped.namelist()[0].partition("/")[0]  # torch wants every entry under the same one
        for name, data in members.items():
            zipped.writestr(zipfile.ZipInfo(f"{root}/{OWN_FOLDER}{name}"), data, zipfile.ZIP_DEFLATED, 1)


def read_members(archive: Path, prefix: str = "") -> dict[str, bytes]:
    """Those whose names start with `prefix`, by their whole names. Raises `LoadError`."""
    with open_zip(archive) as (_, zipped):
        return members_of(zipped, prefix)


def members_of(zipped: zipfile.ZipFile, prefix: str = "") -> dict[str, bytes]:
    """`read_members`, of an archive that is open."""
    entries = {entry.filename.partition("/")[2]: entry for entry in zipped.infolist()}
    return {
        name.removeprefix(OWN_FOLDER): zipped.read(entry)
        for name, entry in entries.items()
        if name.startswith(OWN_FOLDER + prefix)
    }
