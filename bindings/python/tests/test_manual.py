import re
import runpy
from pathlib import Path

import pytest
from conftest import ON_GPU

HERE = Path(__file__).parent
FIRST, *LATER = re.findall(r"```python\n(.*?)```", (HERE.parents[2] / "docs/python.md").read_text(), re.DOTALL)


@pytest.mark.skipif(ON_GPU, reason="the samples use the simulator, and JAX's default device is a GPU")
@pytest.mark.parametrize("sample", LATER, ids=lambda sample: sample.split()[1])
def test_the_samples_run(sample, monkeypatch):
    pytest.importorskip(sample.split()[1])
    monkeypatch.chdir(HERE)
    exec(FIRST + sample, {})


@pytest.mark.parametrize("page", ["README.md", "docs/kernels.md", "docs/attention.md", "docs/decoding.md"])
def test_the_kernel_librarys_samples_run(page: str) -> None:
    samples = re.findall(r"```python\n(.*?)```", (HERE.parents[2] / page).read_text(), re.DOTALL)
    assert samples
    exec("".join(samples), {})


@pytest.mark.parametrize("page", ["docs/quantization.md", "docs/experts.md"])
def test_the_samples_with_pytorch_run(page: str) -> None:
    pytest.importorskip("torch")
    test_the_kernel_librarys_samples_run(page)


def test_the_guide_for_triton_runs(tmp_path: Path) -> None:
    pytest.importorskip("triton")
    (sample,) = re.findall(r"```python\n(.*?)```", (HERE.parents[2] / "docs/ptx.md").read_text(), re.DOTALL)
    # Triton reads a kernel's source from its file.
    (tmp_path / "guide.py").write_text(sample)
    runpy.run_path(str(tmp_path / "guide.py"))["test_double"]()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_operators_samples_run() -> None:
    pytest.importorskip("torch"), pytest.importorskip("jax")
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (HERE.parents[2] / "docs/operators.md").read_text(), re.DOTALL)), {}
    )
