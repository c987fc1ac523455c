import subprocess
import sys

import pytest

from serrate.core.digests import code_on_disk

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


def test_a_package_that_is_installed_beneath_this_environment_is_not_read(tmp_path, monkeypatch):
    (library := tmp_path / "site-packages/some_library").mkdir(parents=True)
    (library / "__init__.py").write_text("")
    (tmp_path / "some_operators.py").write_text("import some_library\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(library.parent)
    before = code_on_disk(["some_operators"])
    (library / "__init__.py").write_text("# changed in place")
    assert code_on_disk(["some_operators"]) == before
