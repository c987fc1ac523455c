"""Writes sampled requests to Parquet on a thread of its own. Where that falls behind or fails, records are dropped."""

import logging
import secrets
import threading
from collections import Counter, defaultdict, deque
from pathlib import Path
from random import random
from time import monotonic, time

import pyarrow as pa

from serrate.serving.answered import Answered
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Snapshot
from serrate.wire.arrow.log_files import STORED_KEY, Record, log_table, repeated_bytes, write_log

log = logging.getLogger(__name__)

TICK_SECONDS, FILE_SECONDS, CLOSE_SECONDS = 1.0, 2.0, 10.0
MAX_WAITING_BYTES, TICK_BYTES, FILE_BYTES = 64 << 20, 64 << 20, 32 << 20
RECORD_BYTES = 4096  # what a request holds beside its body


class PredictionLog:
    """A `Listener`."""

    def __init__(self, folder: Path, share: float) -> None:
        self._folder, self._share = folder, share
        self._waiting: deque[tuple[float, Answered]] = deque()
        self._taken_bytes = self._done_bytes = 0  # each has one writer, so neither needs a lock
        self._shed, self._counts = Counter[str](), Counter[tuple[str, str]]()  # likewise
        self._unwritten: dict[tuple[str, pa.Schema, bytes], list[pa.Table]] = defaultdict(list)
        self._complaint = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="serrate-prediction-log", daemon=True)
        self._thread.start()

    def sample(self, model: Model, count: int) -> list[int]:
        """A pipeline's stages are logged by their own names."""
        return [] if model.info.stages else [at for at in range(count) if random() < self._share]

    def on_answer(self, answered: Answered) -> None:
        if self._taken_bytes - self._done_bytes + (size := _size(answered)) > MAX_WAITING_BYTES:
            self._shed[answered.model.name] += _rows_in(answered)
        elif _rows_in(answered):
            self._taken_bytes += size
            self._waiting.append((time(), answered))

    def close(self) -> None:
        """A disk that hangs must not keep the process from ending."""
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)

    def snapshot(self) -> Snapshot:
        counts = Counter(dict(self._counts)) + Counter({(name, "dropped"): n for name, n in self._shed.items()})
        return {("serrate_prediction_log_rows_total", *labels): [count] for labels, count in counts.items()}

    def _keep_writing(self) -> None:
        due, closing = monotonic() + FILE_SECONDS, False
        while not closing:
            closing = self._closing.wait(TICK_SECONDS)
            self._convert()
            held = sum(table.get_total_buffer_size() for tables in self._unwritten.values() for table in tables)
            if closing or held > FILE_BYTES or monotonic() > due:
                due = monotonic() + FILE_SECONDS
                self._write()

    def _convert(self) -> None:
        """The smallest go first, so that a request which would fill the memory costs no other its place."""
        taken, records = [self._waiting.popleft() for _ in range(len(self._waiting))], []
        for when, answered in taken:
            try:
                records.append((answered.model, _record(when, answered)))
            except Exception as error:
                self._drop(answered.model.name, _rows_in(answered), type(error).__name__)
        by_kind, room = defaultdict[tuple[Model, bool, frozenset[str]], list[Record]](list), TICK_BYTES
        for model, record in sorted(records, key=lambda pair: pair[1].size):
            if (room := room - record.size) < 0:
                self._drop(model.name, len(record.places), f"a second's features take over {TICK_BYTES} bytes")
            else:
                by_kind[model, record.columns.retrieves, frozenset(record.scores)].append(record)
        for (model, *_), own in by_kind.items():
            self._add(model, own)
        self._done_bytes += sum(_size(answered) for _, answered in taken)

    def _add(self, model: Model, records: list[Record]) -> None:
        """Where they make no one table, each makes its own."""
        try:
            table = log_table(model.name, model.version, model.signature, model.rules, records)
        except Exception as error:  # its message may quote a feature's value
            if len(records) == 1:
                return self._drop(model.name, len(records[0].places), type(error).__name__)
            for record in records:
                self._add(model, [record])
        else:
            self._unwritten[model.name, table.schema, table.schema.metadata[STORED_KEY]].append(table)
        return None

    def _write(self) -> None:
        while self._unwritten:
            (name, *_), tables = self._unwritten.popitem()
            rows = sum(map(len, tables))
            try:
                write_log(self._folder / name, tables)
            except (OSError, pa.ArrowException) as error:
                self._drop(name, rows, getattr(error, "strerror", None) or str(error))
            else:
                self._counts[name, "written"] += rows
                self._complaint = ""

    def _drop(self, name: str, rows: int, cause: str) -> None:
        self._counts[name, "dropped"] += rows
        if cause != self._complaint:
            log.error("the prediction log in %s drops records: %s", self._folder, cause)
        self._complaint = cause


def _record(when: float, answered: Answered) -> Record:
    request_id = answered.request_id.decode() if answered.request_id else secrets.token_hex(8)
    columns = answered.columns(answered.model, answered.body)
    request = answered.request
    record = Record(when, request_id, answered.revision, columns, request.stored, answered.scores, 0, request.ranking)
    return record._replace(size=len(answered.body) + repeated_bytes(columns, record.places))


def _rows_in(answered: Answered) -> int:
    values, lengths = next(iter(answered.scores.values()))
    return len(values if lengths is None else lengths)


def _size(answered: Answered) -> int:
    """A shared or stored value is written for every row."""
    rows, size = answered.request.rows, RECORD_BYTES + len(answered.body)
    if rows.shared or answered.request.stored:
        values = int(rows.lengths[rows.index].sum()) + sum(block.size for block in rows.dense.blocks)
        size += 8 * values * (_rows_in(answered) if rows.search else 1)
    return size
