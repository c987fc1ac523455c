"""A part's process."""

import faulthandler
import sys
import time
import traceback
from argparse import Namespace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any


def work(options: Namespace, part: tuple[Any, ...], results: Connection) -> None:
    """`part` is a function in `parts`, and its arguments. If it crashes or runs out of time, it says where it was."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(0.1, options.end - time.time() - 1))
    try:
        for result in getattr(import_module("benchmarks.gpu.parts"), part[0])(options, *part[1:]):
            results.send(result)
    except Exception:
        results.send(f"{part}:\n\n```\n{traceback.format_exc()}```\n")
        sys.exit(1)
