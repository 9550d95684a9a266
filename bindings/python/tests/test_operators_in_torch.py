"""What PyTorch does around an operator: autocast, checkpointing, export, `torch.func` and CUDA graphs."""

import io
import weakref

import pytest
from conftest import ON_GPU, capture, needs_gpu

import mosaic
from mosaic import kernels

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytest.importorskip("mosaic.torch")
checkpointing = pytest.importorskip("torch.utils.checkpoint")
functional = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def variables(*shapes, **options):
    return [torch.randn(shape, device=DEVICE, requires_grad=True, **options) for shape in shapes]


def block(x, weight):
    return kernels.softmax(kernels.rms_norm(x, weight))


def reference(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-5).softmax(-1)


def outcome(function, *inputs):
    y = function(*inputs)
    return [y, *torch.autograd.grad(y.float().square().sum(), inputs)]


def compiled(function):
    return torch.compile(function, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True)


every_way = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


@every_way
def test_autocast_lowers_a_product_and_promotes_a_norm(wrap):
    def layer(x, matrix, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = kernels.gemm(x, matrix)
            return hidden, kernels.rms_norm(hidden, weight)

    x, matrix, weight = inputs = variables((4, 16), (16, 8), 8)
    hidden, y = wrap(layer)(*inputs)
    assert (hidden.dtype, y.dtype) == (torch.bfloat16, torch.float32)
    expected = functional.rms_norm(x.bfloat16().float() @ matrix.bfloat16().float(), [8], weight, 1e-5)
    gradients = [torch.autograd.grad(it[:, 0].sum(), inputs) for it in (y, expected)]
    torch.testing.assert_close([y, gradients[0]], [expected, gradients[1]], rtol=2e-2, atol=2e-2)


def test_the_dispatchers_operator_is_functional_and_has_its_gradient():
    inputs = variables((2, 8), 8)
    operator = torch.ops.mosaic.rms_norm
    assert not operator.default._schema.is_mutable
    got = outcome(lambda x, weight: torch.ops.mosaic.softmax(operator(x, weight, epsilon=1e-5)), *inputs)
    torch.testing.assert_close(got, outcome(reference, *inputs))


@pytest.mark.parametrize("way", ["reentrant", "hooks", "selective", "compiled"])
def test_activation_checkpointing(way):
    options = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        kept = [torch.ops.mosaic.rms_norm.default]
        options["context_fn"] = lambda: checkpointing.create_selective_checkpoint_contexts(kept)

    def checkpointed(x, weight):
        return checkpointing.checkpoint(block, x, weight, **options)

    inputs = variables((2, 8), 8)
    (compiled(checkpointed) if way == "compiled" else checkpointed)(*inputs).square().sum().backward()
    torch.testing.assert_close([it.grad for it in inputs], outcome(reference, *inputs)[1:])


@every_way
def test_checkpointing_draws_the_same_seed_again(wrap):
    def attend(q, k, v):
        return kernels.attention(q, k, v, dropout=0.5)

    checkpointed = wrap(lambda *inputs: checkpointing.checkpoint(attend, *inputs, use_reentrant=False))
    q, k = variables((1, 1, 16, 16), (1, 1, 16, 16), dtype=torch.float16)
    # With these values the result is the weights that were kept, and their gradient is its column sums.
    v = torch.eye(16, device=DEVICE, dtype=torch.float16)[None, None].requires_grad_()
    kept = checkpointed(q, k, v)
    torch.testing.assert_close(torch.autograd.grad(kept[..., 0].sum(), v)[0][..., 0], kept.sum(2), rtol=1e-2, atol=1e-3)
    assert not torch.equal(kept == 0, checkpointed(q, k, v) == 0)


def test_an_exported_program_keeps_its_symbolic_sizes_and_its_gradient():
    class Block(torch.nn.Module):
        def forward(self, x, weight):
            return block(x, weight)

    sizes = {"x": {0: torch.export.Dim("rows")}, "weight": None}
    program = torch.export.export(Block(), tuple(variables((4, 8), 8)), dynamic_shapes=sizes)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    inputs = variables((7, 8), 8)
    torch.testing.assert_close(outcome(torch.export.load(file).module(), *inputs), outcome(reference, *inputs))


def test_one_compile_serves_other_sizes():
    graphs = []
    function = torch.compile(
        block, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows, columns in [(3, 8), (5, 16)]:
        inputs = variables((rows, columns), columns)
        torch.testing.assert_close(outcome(function, *inputs), outcome(reference, *inputs))
    assert len(graphs) == 1


def test_gradients_for_each_row_with_torch_func():
    def for_each_row(function, *inputs):
        gradient = torch.func.grad(lambda x, weight: function(x, weight).square().sum(), (0, 1))
        return torch.vmap(gradient, (0, None))(*inputs)

    inputs = [it.detach() for it in variables((3, 2, 8), 8)]
    torch.testing.assert_close(for_each_row(block, *inputs), for_each_row(reference, *inputs))


def test_a_vectorized_jacobian():
    inputs = tuple(variables((2, 8), 8))
    got, expected = (torch.autograd.functional.jacobian(it, inputs, vectorize=True) for it in (block, reference))
    torch.testing.assert_close(got, expected)


def test_vmap_makes_one_launch_where_the_schema_allows():
    (x,) = variables((5, 3, 8))
    with mosaic.profile.Profiler() as profiler:
        y = torch.vmap(kernels.softmax, 1, 1)(x.detach()[0].T)
    torch.testing.assert_close(y, x[0].T.softmax(0))
    assert [kernel.calls for kernel in profiler.finish().kernels] == [1]


@every_way
def test_a_given_result_gets_the_gradient_too(wrap):
    def into(x, weight):
        return kernels.rms_norm(x, weight, out=torch.empty_like(x)).softmax(-1)

    inputs = variables((2, 8), 8)
    torch.testing.assert_close(outcome(wrap(into), *inputs), outcome(reference, *inputs))


def test_a_gradient_that_is_not_needed_is_not_computed():
    x, weight = variables((2, 8), 8)
    kernel_names = []
    for each in (weight, weight.detach()):
        y = kernels.rms_norm(x, each).sum()
        with mosaic.profile.Profiler() as profiler:
            y.backward()
        kernel_names.append({kernel.name for kernel in profiler.finish().kernels if "at::" not in kernel.name})
    assert kernel_names[1] < kernel_names[0]


def test_a_scalar_that_needs_a_gradient_is_refused():
    x, epsilon = variables((2, 8), ())
    with pytest.raises(mosaic.ArgumentError, match="`epsilon`: it requires grad"):
        kernels.rms_norm(x, epsilon=epsilon.abs())


@pytest.mark.parametrize("softmax", [kernels.softmax, torch.ops.mosaic.softmax], ids=["function", "operator"])
def test_the_graph_keeps_only_what_the_gradient_takes(softmax):
    (x,) = variables((2, 8))
    # The first call imports modules, whose frames wait for the collector.
    for _ in range(2):
        hidden = x * 2
        y, left = softmax(hidden), weakref.ref(hidden)
        del hidden
    assert y.requires_grad and left() is None


def test_a_second_derivative_raises():
    (x,) = variables((2, 8))
    (gradient,) = torch.autograd.grad(kernels.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(mosaic.Error, match="`softmax_backward` has no gradient"):
        gradient.sum().backward()


def test_a_saved_tensor_that_has_changed_is_noticed():
    y = kernels.softmax(*variables((2, 8)))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@needs_gpu
def test_a_cuda_graph_holds_both_passes():
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = variables((300, 256), 256)
        outcome(block, *inputs)
    torch.cuda.synchronize()
    with capture(graph := torch.cuda.CUDAGraph()):
        got = outcome(block, *inputs)
    for _ in range(2):
        inputs[0].data.normal_()
        graph.replay()
        torch.testing.assert_close(got, outcome(reference, *inputs))


@needs_gpu
def test_inductors_cuda_graphs():
    function = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = variables((300, 256), 256)
        torch.testing.assert_close(outcome(function, *inputs), outcome(reference, *inputs))


@needs_gpu
def test_scratch_memory_is_pytorchs():
    a, b = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in [(1024, 2048), (1024, 8)])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert (kernels.gemm(a[:, ::2], b) == 1024).all()
    assert torch.cuda.max_memory_allocated() - before >= a.nbytes // 2
