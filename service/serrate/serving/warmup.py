"""Runs an engine on batches of several sizes before any caller does, and notes how long they take."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import perf_counter

import numpy as np

from serrate.core.chunks import Budget
from serrate.core.collate import collate
from serrate.core.profile import Profile, misfits, parse_profile, read_profile
from serrate.core.rows import Rows, join
from serrate.core.samples import sample
from serrate.core.search import Search
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.engine.engine import Engine
from serrate.engine.verifier import time_batch
from serrate.errors import ConfigError
from serrate.repository.layout import PROFILE_SUFFIX
from serrate.serving.batching.cost import Costs, SearchCosts
from serrate.serving.batching.runner import overlapped_cost
from serrate.serving.model import ModelInfo
from serrate.serving.traffic.synthesis import Synthesizer
from serrate.wire.request import Limits

log = logging.getLogger(__name__)

REQUESTS_IN_A_BATCH = (1, 1, 1, 1, 2, 4, 8, 16, 32, 64)
_SIZES = ((1, 2), (8, 2), (8, 100), (64, 2), (256, 2))  # rows, and the longest list
_ENOUGH_SECONDS = 0.05


def warm_up(signature: Signature, engine: Engine, typical: Iterable[Rows] = ()) -> Costs:
    """`typical` are ever larger batches like those that callers will send. Made-up ones cover the other sizes."""
    costs, rng = Costs(engine.buckets), np.random.default_rng(0)
    one_of_each_bucket = (sample(signature, rng, bucket, 2) for bucket in engine.buckets)
    for batches in ((sample(signature, rng, *size) for size in _SIZES), one_of_each_bucket, typical):
        for rows in batches:
            with suppress(Exception):  # a size that the model fails on is only one point fewer
                seconds = min(_cost(engine, rows) for _ in range(3))
                costs.record(len(rows), rows.lookups(signature), seconds)
                if seconds > _ENOUGH_SECONDS:
                    break
    return costs


def warm_up_searches(info: ModelInfo, engine: Engine) -> SearchCosts:
    """Only where the engine holds the items' values for a scan. Other costs are learned from the first requests."""
    costs, items = SearchCosts(), info.items
    if not (items and items.is_declared and (retriever := engine.retriever()) and retriever.scanned_outputs):
        return costs
    name, rng = retriever.scanned_outputs[0], np.random.default_rng(0)
    search = Search(100, ((name, 1),), (name,), (), [], items.features)
    with suppress(Exception):  # a request will meet the same, and say so
        for users in (1, 1, 4, 16):
            rows, start = sample(info.signature, rng, users), perf_counter()
            engine.search(rows, [search] * min(users, len(rows)))
            costs.record(min(users, len(rows)), 0, seconds := perf_counter() - start)
            if seconds > 10 * _ENOUGH_SECONDS:
                break
    return costs


def profile_of(shipped: tuple[str, bytes] | None, name: str, settings: Settings) -> Profile | None:
    """The revision's, or else the one being recorded. Raises `ConfigError`."""
    if shipped:
        return parse_profile(*shipped)
    recorded = settings.profile_dir and settings.profile_dir / (name + PROFILE_SUFFIX)
    is_there = recorded and os.path.isfile(recorded)  # noqa: PTH113  # unlike `Path.is_file`, it never raises
    return read_profile(recorded) if recorded and is_there else None


def profile_batches(
    shipped: tuple[str, bytes] | None, info: ModelInfo, settings: Settings
) -> tuple[Iterable[Rows], list[str]]:
    """Batches and warnings, from the profile. None can stop a load."""
    batches: Iterable[Rows] = ()
    try:
        if not (profile := profile_of(shipped, info.name, settings)):
            return (), []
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


def _cost(engine: Engine, rows: Rows) -> float:
    timing = time_batch(engine, rows)
    return overlapped_cost(*timing) if engine.in_flight > 1 else timing.host_to_host
