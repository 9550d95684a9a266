import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import PROGRAM, capture, needs_gpu

import mosaic
from mosaic import profile

TIMED = """gpu.module @m {
  gpu.func @timed(%data: memref<?xf32>) kernel {
    %i = gpu.thread_id x
    "mosaic.region_begin"() {name = "load"} : () -> ()
    %value = memref.load %data[%i] : memref<?xf32>
    "mosaic.region_end"() {name = "load"} : () -> ()
    gpu.return
  }
}"""


def saxpy(program, x, y):
    program.kernel("saxpy").launch(mosaic.Grid.covering(len(y), 64), 2.0, x, y)


def events(found, category):
    return [event for event in json.loads(found.chrome_trace())["traceEvents"] if event.get("cat") == category]


def test_the_simulator_counts_and_gives_no_time(simulated, tmp_path):
    x, y = np.ones(128, np.float32), np.zeros(128, np.float32)
    profile.set_stream_name("</script>名", device="sim")
    with profile.Profiler("sim") as profiler, profile.range("two steps"):
        saxpy(simulated, x, y)
        saxpy(simulated, x, y)
    saxpy(simulated, x, y)
    found = profiler.finish()
    assert found.is_simulated
    assert [(kernel.name, kernel.calls, kernel.time) for kernel in found.kernels] == [("saxpy", 2, None)]
    assert [(it.kind, it.stream, it.blocks) for it in found.activities] == [("kernel", "</script>名", (2, 1, 1))] * 2
    assert {(it.memory, it.file, it.requests, it.ideal) for it in found.accesses} == {("global", "kernels.mlir", 8, 32)}
    assert [event["name"] for event in events(found, "user")] == ["two steps"]
    assert "saxpy" in str(found)
    found.write_trace(tmp_path / "t.json")
    found.write_html(tmp_path / "t.html")
    assert json.loads((tmp_path / "t.json").read_bytes())["otherData"]["simulated"]
    assert (tmp_path / "t.html").read_bytes().count(b"</script>") == 2


@pytest.mark.parametrize(
    ("regions", "capacity", "passes", "dropped"), [(True, 1, [2], 0), (True, 0, [], 2), (False, 1, [], 0)]
)
def test_regions_are_recorded_if_compiled_in(regions, capacity, passes, dropped):
    kernel = mosaic.compile(TIMED, device="sim", regions=regions).kernel("timed")
    with profile.Profiler("sim", region_capacity=capacity) as profiler:
        kernel.launch(mosaic.Grid(1, 64), np.ones(64, np.float32))
    found = profiler.finish()
    assert ([region.passes for region in found.regions], found.dropped_regions) == (passes, dropped)
    assert bool(found.warnings) == bool(dropped)


def test_exceptions_pass_through():
    def fail():
        raise KeyError("mine")

    with pytest.raises(KeyError), profile.Profiler("sim") as profiler:
        profile.measure(profile.range("failing")(fail), device="sim")
    assert [event["name"] for event in events(profiler.finish(), "user")] == ["failing"]
    assert profile.measure(lambda: None, device="sim").method == "simulator"


@pytest.mark.parametrize("limit", [-1, 1.5, "8", 2**64])
def test_bad_limits_are_refused(limit):
    with pytest.raises(mosaic.ArgumentError, match="whole number"):
        profile.Profiler("sim", region_blocks=limit)


def test_a_wrong_cupti_is_named():
    with pytest.raises(mosaic.Error, match=r"/absent/libcupti\.so"):
        profile.load_cupti("/absent/libcupti.so")


@needs_gpu
def test_pytorchs_kernels_show_beside_ours():
    torch = pytest.importorskip("torch")
    x, y, side = torch.ones(4096, device="cuda"), torch.zeros(4096, device="cuda"), torch.cuda.Stream()
    saxpy(PROGRAM, x, y)
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        saxpy(PROGRAM, x, y)
    profile.set_stream_name("side", side)
    with profile.Profiler() as profiler, torch.cuda.stream(side):
        saxpy(PROGRAM, x, y)
        y.add_(1)
        graph.replay()
        assert profile.measure(lambda: y.add_(1)).method == "cupti"
    ours, theirs, replayed, _ = profiler.finish().activities
    assert [(it.name, it.stream, it.in_graph) for it in (ours, replayed)] == [
        ("saxpy", "side", False),
        ("saxpy", "side", True),
    ]
    assert ("at::native" in theirs.name, theirs.stream) == (True, "side")


@needs_gpu
def test_pytorchs_profiler_works_after_ours():
    """It keeps CUPTI for good, so no later test can profile on the GPU."""
    torch = pytest.importorskip("torch")
    x, y = torch.ones(4096, device="cuda"), torch.zeros(4096, device="cuda")
    with profile.Profiler() as profiler:
        saxpy(PROGRAM, x, y)
    assert [kernel.calls for kernel in profiler.finish().kernels] == [1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        saxpy(PROGRAM, x, y)
        with pytest.raises(mosaic.Error, match="another profiler"):
            profile.Profiler()
        assert profile.measure(lambda: saxpy(PROGRAM, x, y)).method == "events"
    assert [event.count for event in theirs.key_averages() if event.key == "saxpy"] == [2]


def test_the_manuals_sample_runs(simulated, tmp_path, monkeypatch):
    (sample,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/profiling.md").read_text(), re.DOTALL
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOSAIC_DEVICE", "sim")
    exec(sample, {"step": lambda: saxpy(simulated, np.ones(8, np.float32), np.ones(8, np.float32))})
    assert "saxpy" in (tmp_path / "step.html").read_text()
