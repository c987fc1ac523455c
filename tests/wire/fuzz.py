"""Fuzzes the C++ reader, built with AddressSanitizer and UBSan, against the general one.

    python -m tests.wire.fuzz [FIRST_SEED [SEEDS]]

Each seed makes a model, limits, rules and a valid request, and damages that request in many ways. Whatever the C++
reader takes, the general one must take with the same result. A failure is in the seed after the last that passed.
"""

import ctypes
import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pybind11

NATIVE = Path(__file__).parents[2] / "service/native"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHECKED_CONTAINERS = ["-D_GLIBCXX_ASSERTIONS", "-D_GLIBCXX_SANITIZE_VECTOR"]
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
            subprocess.run(["g++", *flags, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, sorted(sources.glob("*.cpp"), key=lambda path: path.stem != "requests")))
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
        for _ in range(15):
            yield encoded(mutated(rng, document, ODDITIES + ODD_IN[encoding], list(rows[0])), encoding)
            yield damaged(rng, body)
            yield damaged(rng, body)


def fenced(read, body, encoding):
    """Python ends bytes with a zero, which would hide a read of one byte too many."""
    runtime, end = ctypes.CDLL(None), ctypes.c_void_p(np.frombuffer(body, np.uint8).ctypes.data + len(body))
    if len(body) > 1:  # shorter ones are shared
        runtime.__asan_poison_memory_region(end, ctypes.c_size_t(1))
    try:
        return read(body, encoding)
    finally:
        runtime.__asan_unpoison_memory_region(end, ctypes.c_size_t(1))


def fuzz(library, seeds):
    """Serrate is imported only here, once the sanitized build stands in for its extension."""
    spec = importlib.util.spec_from_file_location("serrate._native", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from serrate.core.rules import FeatureRules, OutOfRange
    from serrate.errors import RequestError, TooLarge
    from serrate.wire.decode import Decoder
    from serrate.wire.request import Encoding, Limits
    from tests.wire.spellings import meaning, random_case

    def result(signature, read, *arguments):
        try:
            request = read(*arguments)
        except RequestError as error:
            return TooLarge if isinstance(error, TooLarge) else error
        return request and (
            *(meaning(request.rows, signature), request.rows.shared),
            *(request.outputs, request.packed, request.rule_uses),
        )

    counts = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        limits = Limits(rng.choice([2, 5, 1000]), rng.choice([6, 1000, 1000]))
        with_ids = [feature.name for feature in (*signature.sparse, *signature.dense) if feature.ids]
        rules = {name: FeatureRules(OutOfRange.MODULO) for name in with_ids if seed % 2}
        native, general = (Decoder(signature, limits, rules, native) for native in (True, False))
        for encoding in Encoding:
            for body in bodies(rng, signature, rows, shared, encoding):
                found = result(signature, fenced, native.decode_quickly, body, encoding)
                counts["left" if found is None else "taken"] += 1
                if found is not None:
                    expected = result(signature, general.decode, body, encoding)
                    assert found == expected, f"the readers differ on {body!r}: {found} against {expected}"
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
