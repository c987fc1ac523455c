"""With this folder in PYTHONPATH, a server's engine is on the stand-in though the server has no `--import`.

That flag is part of the cache's key, so with it a server could not use the models that other tests have prepared.
"""

import sys

if "engine-0" in sys.orig_argv:
    import tests.gpu.stand_in  # noqa: F401
