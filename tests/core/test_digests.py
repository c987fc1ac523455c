import subprocess
import sys

import pytest

FILES = {
    "operators/__init__.py": "from operators import scale\n",
    "operators/scale.py": "def scale(x):\n    from constants import FACTOR\n    return FACTOR * x\n",
    "constants.py": "import os, tuning\nFACTOR = 2\n",
    "tuning.py": "",
    "kernels.so": "",
    "unrelated.py": "",
}


@pytest.mark.parametrize("changed", FILES)
def test_the_digest_of_an_imported_module_covers_the_code_that_it_reaches(tmp_path, changed):
    def digest():
        code = "from serrate.core.digests import code_digest; print(code_digest(['operators.scale']))"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)

    (tmp_path / "operators").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    before = digest()
    (tmp_path / changed).write_text(FILES[changed] + "# changed")
    assert (digest() == before) == (changed == "unrelated.py")
