"""Fuzzes the C++ reader, built with AddressSanitizer and UBSan, against the Python one.

    python -m tests.wire.fuzz [FIRST_SEED [SEEDS]]

Each seed makes a model, limits, rules and a valid request, and damages that request in many ways. Both readers must
give the same rows or the same error, in every protocol. A failure is in the seed after the last that passed.
"""

import ctypes
import importlib.util
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pybind11

NATIVE = Path(__file__).parents[2] / "service/native"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHECKED_CONTAINERS = ["-D_GLIBCXX_ASSERTIONS", "-D_GLIBCXX_SANITIZE_VECTOR"]
PLAIN_SOURCES = ["reader.cpp", "bind.cpp", "columns.cpp", "tensors.cpp"]
MODULE = """
#include "describing.cpp"
#include "heads.cpp"
#include "objects.cpp"
#include "ranking.cpp"
#include "requests.cpp"

PYBIND11_MODULE(_native, module) {
    serrate::bind_reader(module);
    serrate::bind_ranking(module);
    module.attr("HAS_KERNELS") = false;
}
"""
"""The extension as it is on a processor that has no kernels. It is one unit, since pybind11 is slow to compile."""
PATCHES = [
    *(bytes([byte]) for byte in b'0123456789-+.eE ,:"[]{}\\\t\0\x80\x90\xa0\xc0\xc2\xc4\xca\xcf\xd3\xdc\xdf\xff'),
    *(
        b"null",
        b"true",
        b"1e999",
        b"-0",
        b"9" * 19,
        b"\\u",
        b"\\ud83d",
        b"\\udc00",
        b"\\u-001",
        b"\xdd\xff\xff\xff\xff",
    ),
]


def build(sources, folder):
    """Compiles those sources that have no object in `folder` yet."""
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-g1", *SANITIZERS, *CHECKED_CONTAINERS]
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]

    def compiled(source):
        if not (target := folder / f"{source.stem}.o").exists():
            subprocess.run(["g++", *flags, f"-I{sources}", "-c", source, "-o", target], check=True)
        return target

    (module := folder / "module.cpp").write_text(MODULE)
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, [module, *(sources / name for name in PLAIN_SOURCES)]))
    objects.sort(key=lambda path: path.stem != "reader")  # the first copy of an inline function is the one that runs
    subprocess.run(["g++", "-shared", *SANITIZERS, *objects, "-o", library := folder / "_native.so"], check=True)
    return library


def run(library, first_seed, seeds):
    """In a process of its own, since the sanitizer's runtime must be loaded first."""
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    env = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:handle_abort=1",
        "SANITIZED_LIBRARY": str(library),
    }
    command = [sys.executable, "-m", "tests.wire.fuzz", str(first_seed), str(seeds)]
    return subprocess.run(command, env=env, cwd=NATIVE.parents[1], capture_output=True, text=True, check=False)


def damaged(rng, body):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, source = rng.randrange(len(body) + 1), rng.randrange(len(body) + 1)
        patch = rng.choice([b"", rng.randbytes(1), rng.choice(PATCHES), body[source : source + rng.randint(1, 30)]])
        body = body[:at] + patch + body[at + rng.choice([0, 1, 1, len(patch), len(body)]) :]
    return body


def bodies(rng, signature, rows, shared, encoding):
    from tests.wire.spellings import Speller, encoded, escaped
    from tests.wire.test_properties import ODD_IN, ODDITIES, mutated

    for attempt in range(3):
        document = Speller(rng, signature, encoding, rare=attempt == 2).request(rows, shared)
        body = escaped(rng, document) if encoding.name == "JSON" and attempt else encoded(document, encoding)
        yield body
        for _ in range(6):
            yield encoded(mutated(rng, document, ODDITIES + ODD_IN[encoding], list(rows[0])), encoding)
            yield damaged(rng, body)
            yield damaged(rng, body)


def damaged_forms(rng, feed, count):
    """Each of a feed's forms, whole and then damaged, with the function that decodes it."""
    from tests.wire import feeds
    from tests.wire.spellings import encoded
    from tests.wire.test_properties import ODD_IN, ODDITIES, mutated

    names = list(feed.signature.features)
    for name, decode, sent in feed.forms():
        yield decode, sent
        for _ in range(count):
            if name == "objects":
                yield decode, mutated(rng, sent, ODDITIES + ODD_IN[feeds.Encoding.MSGPACK], names)
                continue
            yield decode, damaged(rng, sent)
            if name == "Open Inference":
                head = json.loads(sent[: decode.args[0]])
                text = json.dumps(
                    mutated(rng, head, [*ODDITIES, "BYTES", "INT8", "BF16", *names], ["id", "parameters"])
                )
                yield partial(decode.func, len(text)), text.encode() + sent[decode.args[0] :]
            elif name != "gRPC":
                encoding, document = decode.args[0], feed.document()
                if rng.random() < 0.2:
                    document = {"shared": document["shared"], "items": "all", "top_k": 2, "exclude": []}
                elif rng.random() < 0.2:
                    document |= {"top_k": 2, "filter": {"key": {"not": []}}}
                yield decode, encoded(mutated(rng, document, ODDITIES + ODD_IN[encoding], names), encoding)


def group_of(rng, feed, encoding):
    """Bodies with some of a feed's rows, of which a few have options or are damaged."""
    from tests.wire.spellings import encoded

    rows, shared, group = feed.rows, feed.shared, []
    options = [{}, {"top_k": 1}, {"top_k": 2}, {"top_k": 0}, {"outputs": ["score"]}, {"explain": True}]
    usual = rng.choice(options[:3])
    for _ in range(8):
        feed.rows, feed.shared = rng.choices(rows, k=rng.choice([1, 1, 2, 3])), rng.choice([shared, shared, {}])
        body = encoded(feed.document() | rng.choice([usual] * 6 + options), encoding)
        group.append(damaged(rng, body) if rng.random() < 0.15 else body)
    feed.rows, feed.shared = rows, shared
    return group


class Fenced:
    """The extension's reader. Python ends bytes with a zero, which would hide a read of one byte too many."""

    def __init__(self, reader, counts):
        self._reader, self._counts, self._runtime = reader, counts, ctypes.CDLL(None)

    def __getattr__(self, name):
        def read(sent, *arguments):
            fence = None
            if isinstance(sent, bytes) and len(sent) > 1:  # shorter ones are shared
                fence = ctypes.c_void_p(np.frombuffer(sent, np.uint8).ctypes.data + len(sent)), ctypes.c_size_t(1)
                getattr(self._runtime, "__asan_poison_memory_region")(*fence)
            found = getattr(self._reader, name)(sent, *arguments)
            if fence:
                getattr(self._runtime, "__asan_unpoison_memory_region")(*fence)
            self._counts["left" if found is None or len(found) == 2 else "taken"] += 1
            return found

        return read


def fuzz(library, seeds):
    """Serrate is imported only here, once the sanitized build stands in for its extension."""
    spec = importlib.util.spec_from_file_location("serrate._native", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from serrate.wire.decode import Decoder
    from serrate.wire.request import Encoding, Limits
    from tests.wire.feeds import Feed, by_route, compare_group, outcome
    from tests.wire.spellings import random_case

    counts = Counter()

    def compare(native, python, forms):
        native.native._reader = Fenced(native.native._reader, counts)
        for decode, sent in forms:
            found, expected = outcome(decode, native, sent), outcome(decode, python, sent)
            assert found == expected, f"the readers differ on {sent!r}: {found} against {expected}"
            if isinstance(sent, dict):
                native.native.suspects(sent)

    for seed in seeds:
        rng = random.Random(seed)
        limits = Limits(rng.choice([2, 5, 1000, 1000]), rng.choice([6, 30, 1000, 1000]), rng.choice([5, 32, 32]))
        if seed % 4:
            feed = Feed(rng)
            compare(feed.decoder(True, limits), feed.decoder(False, limits), damaged_forms(rng, feed, 10))
            for encoding in Encoding:
                group = group_of(rng, feed, encoding)
                compare_group(feed.decoder(True, limits), feed.decoder(False, limits), group, encoding)
        else:
            signature, rows, shared = random_case(rng)
            for encoding in Encoding:
                forms = [(partial(by_route, encoding), body) for body in bodies(rng, signature, rows, shared, encoding)]
                compare(*(Decoder(signature, limits, native=native) for native in (True, False)), forms)
        print(f"seed {seed} passed: {counts['taken']} bodies taken so far, and {counts['left']} left", flush=True)


def main(first_seed=0, seeds=1000):
    if library := os.environ.get("SANITIZED_LIBRARY"):
        return fuzz(library, range(first_seed, first_seed + seeds))
    with tempfile.TemporaryDirectory() as folder:
        done = run(build(NATIVE, Path(folder)), first_seed, seeds)
    print(*done.stdout.splitlines()[-1:], done.stderr, sep="\n")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
