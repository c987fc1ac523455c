"""The process that compiles: `python -m serrate.loading.compiler ARCHIVE DEVICE THREADS CACHE_DIR [MODULE...]`.

It is the first to go when memory is short, and it ends when its input closes.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def main(archive: str, device_name: str, threads: str, cache: str, *imports: str) -> None:
    with TemporaryDirectory(prefix="building-", dir=Path(cache, "compiled")) as scratch:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": scratch, "TMPDIR": scratch, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        import torch  # only now, so that it reads those variables

        from serrate.engine.compiled import build_library, library_path, load_library
        from serrate.loading.load import load

        device = torch.device(device_name)
        model = load(
            Path(archive), device="cpu", threads=int(threads), cache_dir=Path(cache), imports=imports, native=False
        )
        program, signature, built = model.program, model.signature, Path(scratch, "model.so")
        build_library(program, signature, device, built)
        function = load_library(built, device)  # if the code crashes, let it be here and not in a server
        for rows in (signature.shapes.min_rows, max(signature.shapes.min_rows, signature.shapes.max_rows or 1000)):
            function(*program.constants_on(device), *program.blank_inputs(signature, min(rows, 1 << 16), device))
        built.replace(library_path(program, signature, device, Path(cache)))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group includes the C++ compiler


if __name__ == "__main__":
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
