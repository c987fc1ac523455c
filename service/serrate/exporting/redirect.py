"""Sends the calls of one of torch's Python functions elsewhere for a while, under whatever name a model imported it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

_lock = threading.RLock()


@contextmanager
def redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls go to `replacement`, which gets the original function before their arguments."""
    with _lock:
        code, keywords, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
        original = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
        original.__kwdefaults__ = keywords

        def choose(*args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == thread
            return replacement(original, *args, **kwargs) if ours else original(*args, **kwargs)

        function.__kwdefaults__ = (keywords or {}) | {"_target": choose}
        function.__code__ = _forward.__code__
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, keywords


def _forward(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    """Its code runs with the other function's globals, so it uses none."""
    return _target(*args, **kwargs)
