"""Says at once all that this host lacks for `make test-gpu`. It takes pytest's arguments."""

import re
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

FOR_TESTS = ["httpx", "psutil", "pyarrow", "pytest", "pytest-xdist"]

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needed = [re.match(r"[\w-]+", each)[0] for each in project["dependencies"]] + FOR_TESTS
    found = {each.name.lower().replace("_", "-") for each in distributions() if each.name}
    if absent := " ".join(name for name in needed if name not in found):
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{sys.executable} lacks: {absent}\nInstall them, or run this on a host with a network and copy "
            f'build/gpu-packages here:\n  make gpu-packages GPU_PYTHON={version} GPU_PACKAGES="{absent}"'
        )

    import torch

    if "--stand-in" not in sys.argv:
        torch.ones(1, device="cuda").item()
    print(f"Python {sys.version.split()[0]} and torch {torch.__version__}")
