"""Every spelling of a platform reaches the handler, and on a GPU the call is inside a CUDA graph."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ON_GPU, needs_gpu

SPELLINGS = ["gpu", "cuda", "CUDA"] if ON_GPU else ["cpu", "Host", "sim"]
GRAPHS, NO_GRAPHS = "--xla_gpu_graph_min_graph_size=1", "--xla_gpu_enable_command_buffer="


def run(case):
    command = [sys.executable, Path(__file__).with_name("xla_graphs.py"), case[0]]
    child = subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": case[1]}, capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr
    print(*case, child.stdout)
    return json.loads(child.stdout)


@pytest.fixture(scope="module")
def reports():
    cases = [(spelling, GRAPHS) for spelling in SPELLINGS] + [("gpu", NO_GRAPHS)] * ON_GPU
    with ThreadPoolExecutor() as pool:
        return dict(zip(cases, pool.map(run, cases), strict=True))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_answers_and_failures(reports, spelling):
    report = reports[spelling, GRAPHS]
    assert report["right"] and report["right_after"] and report["right_at_last"]
    assert "kernel `saxpy`" in report["refused"] and "CUDA_ERROR_INVALID_VALUE" in report["refused"]
    assert all("x is shorter than y" in str(error) for error in report["checks"]), report["checks"]


@needs_gpu
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_call_is_recorded_into_a_graph(reports, spelling):
    counts = reports[spelling, GRAPHS]["counts"]
    # XLA may run the first call directly, to warm up. The answers of the other 19 can only have come from graphs.
    assert counts["recorded"] > 0 and counts["direct"] <= 1, counts


def test_without_graphs_every_call_is_direct(reports):
    assert reports[("gpu", NO_GRAPHS) if ON_GPU else ("cpu", GRAPHS)]["counts"] == {"direct": 20, "recorded": 0}
