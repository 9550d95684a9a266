import subprocess
import sys
import tempfile

import pytest

from mosaic import _native


def output(*command):
    # Python looks in the current folder first, where the sources could hide the installed package.
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tempfile.gettempdir())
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


def test_a_forked_child_can_compile():
    """It has none of the threads that its parent's compiles have left waiting."""
    script = """
import os, mosaic
compile = lambda: mosaic.compile("func.func @main() { return }", device="sim", cache="none")
compile()
if os.fork() == 0:
    import signal
    signal.alarm(60)
    os._exit(compile().functions != ["main"])
print(os.wait()[1])
"""
    assert output(sys.executable, "-c", script) == "0\n"
