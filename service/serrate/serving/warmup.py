"""What a traffic profile does for a version that is loading: it gives batches to warm up on, and warnings."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from serrate.batching.collate import collate
from serrate.batching.pieces import Budget
from serrate.config import Settings
from serrate.errors import ConfigError
from serrate.rows import Rows, join
from serrate.serving.model import ModelInfo
from serrate.signature import Signature
from serrate.traffic.profile import SUFFIX, Profile, misfits, read_profile
from serrate.traffic.synthesis import Synthesizer
from serrate.wire.request import Limits

log = logging.getLogger(__name__)

REQUESTS_IN_A_BATCH = (1, 1, 1, 1, 2, 4, 8, 16, 32, 64)


def profile_batches(archive: Path, info: ModelInfo, settings: Settings) -> tuple[Iterable[Rows], list[str]]:
    """From the profile beside the archive, or else the one that is being recorded. No profile can stop a load."""
    places = [archive.with_name(archive.stem + SUFFIX)]
    places += [settings.profile_dir / (info.name + SUFFIX)] if settings.profile_dir else []
    path = next(filter(os.path.isfile, places), None)  # unlike `Path.is_file`, it never raises
    if path is None:
        return (), []
    batches: Iterable[Rows] = ()
    try:
        profile = read_profile(path)
    except ConfigError as error:
        warnings = [f"{error}; the warm-up goes without it"]
    else:
        batches, warnings = _batches(info.signature, profile, settings), misfits(profile, info.signature)
    for warning in warnings:
        log.warning("%r, version %s: %s", info.name, info.version, warning)
    return batches, warnings


def _batches(signature: Signature, profile: Profile, settings: Settings) -> Iterator[Rows]:
    """Ever larger, until one is full."""
    try:
        limits = Limits(max_rows=settings.batch_rows, max_ids=settings.batch_ids)
        synthesizer, budget = Synthesizer(signature, limits, profile), Budget(signature, settings)
        for count in REQUESTS_IN_A_BATCH:
            requests = [synthesizer.request() for _ in range(1 if budget.alone else count)]
            if requests := [rows for rows in requests if len(rows)]:
                first, *rest = budget.cut(join(requests))
                yield collate([first.take()], signature).rows
                if rest and count > 1:
                    return
    except Exception as error:
        log.warning("the warm-up can't use the traffic profile: %r", error)
