import subprocess
import sys

import pytest

from mosaic import _native


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_only_the_init_symbol_is_exported():
    """Any other could clash with the LLVM inside jaxlib or Triton."""
    symbols = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", _native.__file__).split()
    assert symbols == ["PyInit__native"]


def test_importing_needs_no_framework():
    script = "import sys, mosaic; print({'jax', 'torch', 'numpy'} & set(sys.modules))"
    assert output(sys.executable, "-c", script) == "set()\n"


def test_the_stubs_match_the_extension():
    pytest.importorskip("mypy")
    assert "Success" in output(sys.executable, "-m", "mypy.stubtest", "mosaic._native")
