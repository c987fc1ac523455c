"""Streams, events and graphs. Queued work runs as late as CUDA allows: only when something waits for it."""

import itertools
import os
import threading
import time
import weakref
from collections import defaultdict, deque

import torch

from tests.gpu.counts import VARIABLE, Counts
from tests.gpu.stand_in.memory import spoil

COUNTS = Counts(os.environ.get(VARIABLE))
_POOL_SIZE = 32  # torch deals out so many streams for each priority, and then the same ones again
_running = threading.RLock()
_faults = []
_captures = []
_pools = []  # those that hold memory


class _Thread(threading.local):
    stream = None


_thread = _Thread()


def fault(cause):
    """From now on, every use of the device fails."""
    _faults.append(f"CUDA error: device-side assert triggered ({cause})")
    require_sound()


def require_sound():
    if _faults:
        raise RuntimeError(_faults[0])


def refuse(what, graphs):
    """Fails, and ruins them, if there are any `graphs`: those being captured that forbid it."""
    for graph in graphs:
        graph.ruined = f"CUDA error: operation not permitted when stream is capturing ({what})"
    if graphs:
        raise RuntimeError(graphs[0].ruined)


def _before_waiting(what, queue=None):
    require_sound()
    refuse(what, [graph for graph in _captures.copy() if graph.queue is queue or graph.forbids_waits()])


class _Queue:
    """The work of a stream."""

    def __init__(self):
        self.tasks, self.graph = deque(), None
        self.workspace = None
        """cuBLAS's, made by the first product that is captured here, and dropped with any graph captured here."""

    def submit(self, task, kind=None):
        require_sound()
        if self.graph:
            self.graph.tasks.append(task)
            self.graph.copies += [kind] if kind in ("copies_in", "copies_out") else []
        else:
            self.tasks.append(task)
            if kind:
                COUNTS.add(kind)

    def run(self, until=lambda: False):
        if self.tasks:
            with _running, torch.inference_mode():
                while self.tasks and not until() and not _faults:
                    try:
                        self.tasks[0]()
                    except Exception as error:
                        fault(error)
                    self.tasks.popleft()  # only now, so that no other thread takes it for done
        require_sound()

    def wait(self, what):
        _before_waiting(what, self)
        COUNTS.add("waits")
        self.run()


_queues = defaultdict(_Queue)
_dealt = defaultdict(itertools.count)


class Stream:
    def __init__(self, device=None, priority=0):
        self.queue = _queues[priority, next(_dealt[priority]) % _POOL_SIZE]

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def __hash__(self):
        return id(self.queue)

    def synchronize(self):
        self.queue.wait("a wait for a stream")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


_DEFAULT = Stream(priority=None)


def default_stream(device=None):
    return _DEFAULT


def current_stream(device=None):
    return _thread.stream or _DEFAULT


def set_stream(stream):
    _thread.stream = stream


def synchronize(device=None):
    require_sound()
    refuse("a wait for the whole device", _captures.copy())  # whichever thread captures
    COUNTS.add("waits")
    for queue in list(_queues.values()):
        queue.run()


class _Mark:
    """One recording of an event."""

    def __init__(self, queue):
        self.queue, self.graph, self.time, self.polled = queue, queue.graph, None, False

    def stamp(self):
        self.time = time.perf_counter()

    def reach(self):
        if self.time is None:
            self.queue.run(until=lambda: self.time is not None)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed, self._blocking, self._mark = enable_timing, blocking, None

    def record(self, stream=None):
        queue = (stream or current_stream()).queue
        self._mark = _Mark(queue)
        queue.submit(self._mark.stamp)

    def wait(self, stream=None):
        queue = (stream or current_stream()).queue
        if (mark := self._mark) and mark.graph is not queue.graph:
            refuse("an event that crosses the edge of a capture", [queue.graph or mark.graph])
        if mark and not mark.graph:
            queue.submit(mark.reach)

    def synchronize(self):
        self._require_uncaptured("a wait for an event")
        if self._mark:
            COUNTS.add("waits")
            if not self._blocking:
                COUNTS.add("spins")
            self._mark.reach()

    def query(self):
        """Work that nothing has waited for is unfinished at the first asking, and finished at the second."""
        self._require_uncaptured("a query of an event")
        if not (mark := self._mark):
            return True
        if mark.polled:
            mark.reach()
        mark.polled = True
        return mark.time is not None

    def elapsed_time(self, end):
        require_sound()
        if not (self._timed and end._timed and self._mark and end._mark):
            raise ValueError("Both events must be created with argument 'enable_timing=True', and recorded")
        if self._mark.time is None or end._mark.time is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._mark.time - self._mark.time)

    def _require_uncaptured(self, what):
        _before_waiting(what)
        refuse(what, [self._mark.graph] if self._mark and self._mark.graph else [])


class _Pool:
    """Graphs that share memory. A later one's tensors may lie where an earlier one keeps its temporaries."""

    def __init__(self):
        self.order, self.written = itertools.count(), weakref.WeakSet()
        self.users, self.is_recording = 0, False

    def note_replay(self, graph):
        for later in [other for other in self.written if other.place > graph.place]:
            self.written.remove(later)
            for tensor in later.made:
                spoil(tensor)
        self.written.add(graph)


def graph_pool_handle():
    return _Pool()


def end_allocating_to(device, pool):
    if not pool.is_recording:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    pool.is_recording = False


def release_pool(device, pool):
    if not pool.users:
        fault("a pool was released more often than it was used")
    pool.users -= 1


def empty_cache():
    """It frees nothing while the allocator believes that a capture is under way."""
    require_sound()
    if not any(pool.is_recording for pool in _pools):
        in_use = [queue.workspace.pool for queue in list(_queues.values()) if queue.workspace]
        _pools[:] = [pool for pool in _pools if pool.users or pool in in_use]


def memory_reserved(device=None):
    """Only graphs' pools count."""
    return len(_pools) * (2 << 20)


class _Workspace:
    def __init__(self, pool):
        self.pool = pool


class CUDAGraph:
    """A failed capture is left as torch 2.11 leaves it: its pool is in use, and is still being recorded to."""

    _cleans_up_a_failure = torch.__version__ >= "2.14"

    def __init__(self):
        self.queue = self.ruined = None
        self._ended = False
        self.tasks, self.copies, self.made = [], [], []
        self.borrowed = set()
        """Weak references to the allocations that it uses and did not make. A graph keeps none of them alive."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require_sound()
        queue = current_stream().queue
        if queue is _DEFAULT.queue:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self.queue or queue.graph:
            raise RuntimeError("This graph already holds a capture, or its stream is capturing another.")
        self._pool, self._mode, self._thread = pool or _Pool(), capture_error_mode, threading.get_ident()
        if self._pool.is_recording or (self._pool in _pools and not self._pool.users):
            raise RuntimeError("The pool is being recorded to, or its last graph has gone.")
        self.queue, self.place, queue.graph = queue, next(self._pool.order), self
        self._pool.users, self._pool.is_recording = self._pool.users + 1, True
        _pools.extend({self._pool} - {*_pools})
        _captures.append(self)

    def use_workspace(self):
        """One in its own pool lasts as long as it does. One in another's lasts only as long as the stream keeps it."""
        self.queue.workspace = workspace = self.queue.workspace or _Workspace(self._pool)
        if workspace.pool is not self._pool:
            self.borrowed.add(weakref.ref(workspace))

    def __del__(self):
        if self._ended or (self.queue and self._cleans_up_a_failure):
            self._pool.is_recording &= self._ended
            self._pool.users -= 1
            self.queue.workspace = None

    def forbids_waits(self):
        return self._mode == "global" or (self._mode == "thread_local" and self._thread == threading.get_ident())

    def capture_end(self):
        if current_stream().queue.graph is not self:
            raise RuntimeError("Capture must end on the same stream it began on.")
        _captures.remove(self)
        self.queue.graph = None
        if self.ruined:
            raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture: {self.ruined}")
        self._ended, self._pool.is_recording = True, False
        COUNTS.add("captures")

    def pool(self):
        if not self._ended:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def replay(self):
        if not self._ended:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if not all(reference() for reference in self.borrowed):
            fault("a graph uses memory that has been freed since its capture")
        current_stream().queue.submit(self._run, "graph_launches")
        for kind in self.copies:
            COUNTS.add(kind)

    def _run(self):
        self._pool.note_replay(self)
        for task in self.tasks:
            task()
