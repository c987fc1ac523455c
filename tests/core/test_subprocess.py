import errno
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from serrate.core.processes import jobs as process
from serrate.core.processes.jobs import Cancelled, dismiss, run_in_subprocess
from serrate.errors import ConfigError, LoadError

JOBS = """
import ctypes, os, resource, subprocess, sys, time
from pathlib import Path

def evaluate(code, progress):
    return eval(code, globals() | {"progress": progress})

def echo(*arguments, progress):
    print("from the child")
    progress(1, 2)
    progress(2, 2)
    return arguments

def throw(error, progress):
    raise error

def stuck(progress):
    progress(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
    ctypes.PyDLL(None).sleep(60)  # with the GIL held

def crash(number, progress):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not (forked := os.fork()):
        time.sleep(60)  # with the channel open
    progress(os.getpid(), forked)
    os.kill(os.getpid(), number)

def meet(mine, other, progress):
    mine.touch()
    while not other.exists():
        time.sleep(0.01)
    return os.getpid()
"""


@pytest.fixture(autouse=True)
def _jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(process, "LINGER_SECONDS", 60)
    yield
    dismiss()


def run(name, *arguments, **options):
    return run_in_subprocess(f"jobs:{name}", *arguments, **{"seconds": 30, "memory": 10**9} | options)


def pid(**options):
    return run("evaluate", "os.getpid()", **options)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_arguments_progress_output_and_the_result_arrive(capfd):
    calls, large = [], os.urandom(3 << 20)
    assert run("echo", 1, large, progress=lambda *call: calls.append(call)) == (1, large)
    assert calls == [(1, 2), (2, 2)]
    assert capfd.readouterr().out == "from the child\n"


def test_a_serrate_error_is_raised_again_and_the_child_stays():
    first = pid()
    with pytest.raises(ConfigError, match=r"^wrong$"):
        run("throw", ConfigError("wrong"))
    assert pid() == first


def test_an_os_error_is_raised_again_and_the_child_is_replaced():
    first = pid()
    with pytest.raises(OSError, match="full") as caught:
        run("throw", OSError(errno.ENOSPC, "full"))
    assert caught.value.errno == errno.ENOSPC
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("os._exit(3)", "status 3"), ("sys.exit(4)", "SystemExit"), ("lambda: 0", "ickl")],
)
def test_any_other_failure_is_a_load_error_and_the_child_is_replaced(code, cause):
    first = pid()
    with pytest.raises(LoadError, match=cause):
        run("evaluate", code)
    assert not psutil.pid_exists(first)


def test_a_crash_names_its_signal_and_ends_the_group():
    pids = []
    with pytest.raises(LoadError, match="SIGSEGV"):
        run("crash", signal.SIGSEGV, progress=lambda *call: pids.extend(call))
    wait_until(lambda: dead(pids[0]) and dead(pids[1]))


def test_the_time_limit_ends_the_group():
    pids = []
    pid()
    with pytest.raises(LoadError, match="--prepare-seconds"):
        run("stuck", seconds=1, progress=lambda *call: pids.extend(call))
    wait_until(lambda: dead(pids[0]) and dead(pids[1]))


def test_a_job_that_is_cancelled_ends_its_group():
    pids, cancelled = [], threading.Event()
    with pytest.raises(Cancelled):
        run("stuck", cancelled=cancelled, progress=lambda *call: (pids.extend(call), cancelled.set()))
    wait_until(lambda: dead(pids[0]) and dead(pids[1]))


def test_steady_progress_does_not_put_off_the_time_limit():
    with pytest.raises(LoadError, match="--prepare-seconds"):
        run("evaluate", "any(progress(0, 1) for _ in iter(int, 1))", seconds=0.2)


def test_the_memory_limit():
    with pytest.raises(LoadError, match="--prepare-bytes"):
        run("evaluate", "b'x' * 100_000_000, time.sleep(60)", memory=50_000_000)


def test_preloading_does_not_count_as_time(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(1.1)")
    assert run("evaluate", "'slow' in sys.modules", seconds=1, preload=["jobs", "slow"])


def test_a_preload_that_fails_or_hangs_is_a_load_error(tmp_path, monkeypatch):
    with pytest.raises(LoadError, match="no_such_module"):
        pid(preload=["no_such_module"])
    (tmp_path / "hangs.py").write_text("import time; time.sleep(60)")
    monkeypatch.setattr(process, "PRELOAD_SECONDS", 0.2)
    with pytest.raises(LoadError, match="--prepare-seconds"):
        pid(preload=["hangs"], seconds=0.1)


def test_an_error_in_the_callback_ends_the_child():
    first = pid()
    with pytest.raises(ZeroDivisionError):
        run("echo", progress=lambda done, total: 1 / 0)
    assert not psutil.pid_exists(first)


def test_the_child_gives_way_and_leads_a_group_in_this_session():
    ordinary, nice = pid(), pid(niceness=19)
    assert (os.getpgid(nice), os.getsid(nice)) == (nice, os.getsid(0))
    assert (os.getpriority(os.PRIO_PROCESS, nice), os.sched_getscheduler(nice)) == (19, os.SCHED_IDLE)
    assert pid() == ordinary != nice
    assert run("evaluate", "int(Path('/proc/self/oom_score_adj').read_text()), sys.flags.safe_path") == (1000, True)


def test_the_group_ends_with_a_killed_parent():
    code = "from serrate.core.processes.jobs import *\n"
    code += "run_in_subprocess('jobs:stuck', seconds=60, memory=10**9, progress=print)"
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as parent:
        child, grandchild = map(int, parent.stdout.readline().split())
        parent.kill()
    wait_until(lambda: dead(child) and dead(grandchild))


def test_two_threads_get_a_child_each_which_outlives_them(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    with ThreadPoolExecutor(2) as pool:
        pids = set(pool.map(run, ["meet"] * 2, [a, b], [b, a]))
    assert len(pids) == 2
    assert pid() in pids
    dismiss()
    assert not any(map(psutil.pid_exists, pids))


def test_an_idle_child_ends_and_loses_no_job(monkeypatch):
    for linger in (0, 0.0001, 0.001, 0.01):
        monkeypatch.setattr(process, "LINGER_SECONDS", linger)
        last = pid()
    wait_until(lambda: not psutil.pid_exists(last))


def test_a_child_killed_while_idle_loses_no_job():
    first = pid()
    os.kill(first, signal.SIGKILL)
    assert pid() != first
