"""Each way to run a kernel keeps PyTorch's rules, or says why it cannot."""

import pytest
from conftest import ON_GPU, PROGRAM, SOURCE

import mosaic
from mosaic import Grid, kernels

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
custom_op = pytest.importorskip("mosaic.torch").custom_op
forward_ad = torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
FakeTensorMode = pytest.importorskip("torch._subclasses").FakeTensorMode
TwoTensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

DEVICE, GRID = "cuda" if ON_GPU else "cpu", Grid(1, 8)
SAXPY = PROGRAM.kernel("saxpy")
UNMARKED = mosaic.compile(SOURCE.replace(', mosaic.access = "read"', "").replace(', mosaic.access = "write"', ""))
HOST = mosaic.compile("""
module attributes {gpu.container_module} {
  func.func @add_twice(%x: memref<8xf32> {mosaic.access = "read"}, %y: memref<8xf32> {mosaic.access = "write"}) {
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    gpu.launch blocks(%a, %b, %c) in (%d = %c1, %e = %c1, %f = %c1) threads(%t, %u, %v) in (%g = %c8, %h = %c1, %i = %c1) {
      %from = memref.load %x[%t] : memref<8xf32>
      %old = memref.load %y[%t] : memref<8xf32>
      %twice = arith.addf %from, %from : f32
      %new = arith.addf %twice, %old : f32
      memref.store %new, %y[%t] : memref<8xf32>
      gpu.terminator
    }
    return
  }
}""")
update = custom_op("rules::update", SAXPY, GRID)
transpose = custom_op("rules::transpose", PROGRAM.kernel("transpose"), Grid(1, 8), outputs={"to": (8, 1)})

# Each writes a function of `x` to `y`, which holds zeros, and comes with that function.
WRITERS = {
    "launch": (lambda x, y: SAXPY.launch(GRID, 2.0, x, y), lambda x: 2 * x),
    "host function": (HOST.function("add_twice"), lambda x: 2 * x),
    "custom_op": (lambda x, y: update(2.0, x, y), lambda x: 2 * x),
    "kernels": (lambda x, y: kernels.softmax(x, out=y), lambda x: x.softmax(-1)),
}


def returning(write):
    def call(x):
        write(x, y := torch.zeros_like(x))
        return y

    return call


WAYS = {name: (returning(write), reference) for name, (write, reference) in WRITERS.items()} | {
    "custom_op with an output": (lambda x: transpose(x[None])[:, 0], lambda x: x),
    "kernels with a new result": (kernels.softmax, lambda x: x.softmax(-1)),
    "kernels with no gradient": (lambda x: kernels.softmax_backward(x, x), lambda x: x * (x - (x * x).sum(-1, True))),
}
DIFFERENTIABLE = ["kernels", "kernels with a new result"]
DIRECT = ["launch", "host function"]
OPERATORS = [way for way in WAYS if way not in DIRECT]
every_way, every_writer = pytest.mark.parametrize("way", WAYS), pytest.mark.parametrize("way", WRITERS)
without_gradient = pytest.mark.parametrize("way", [way for way in WAYS if way not in DIFFERENTIABLE])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(*shape, **options):
    return torch.randn(*shape or [8], device=DEVICE, **options)


def assert_right(way, function, x):
    torch.testing.assert_close(function(x), WAYS[way][1](x))


def compiled(function, **options):
    return torch.compile(function, backend="inductor" if ON_GPU else "aot_eager", **options)


@without_gradient
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_forward_pass_works_and_the_backward_pass_raises(way, wrap):
    x = normal(requires_grad=True)
    y = wrap(lambda x: x + WAYS[way][0](x))(x)
    torch.testing.assert_close(y, x + WAYS[way][1](x))
    with pytest.raises(mosaic.Error, match="has no gradient"):
        y.sum().backward()


@every_way
def test_a_backward_pass_that_needs_no_kernel_works(way):
    x, weight = normal(requires_grad=True), normal(requires_grad=True)
    with torch.no_grad():
        assert not WAYS[way][0](x).requires_grad
    (gradient,) = torch.autograd.grad((WAYS[way][0](x) * weight).sum(), weight)
    torch.testing.assert_close(gradient, WAYS[way][1](x))


def test_a_weight_and_every_result_are_in_the_graph():
    q, sums = normal(1, 1, 2, 64, dtype=torch.float16), normal(1, 1, 2)
    kernels.attention(q, torch.nn.Parameter(q), q, log_sum_exp=sums)
    for result in (sums, kernels.gemv(torch.nn.Parameter(normal(2, 8)), normal())):
        assert result.requires_grad


@every_way
def test_a_function_gives_it_both_derivatives(way):
    class Known(torch.autograd.Function):
        forward = staticmethod(lambda context, x: WAYS[way][0](x).clone())
        backward = jvp = staticmethod(lambda context, change: 7 * change)

    x = normal(requires_grad=True)
    Known.apply(x).sum().backward()
    assert x.grad.tolist() == [7] * 8
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(Known.apply(forward_ad.make_dual(x, x.grad))).tangent.tolist() == [49] * 8


def test_register_autograd_gives_an_operator_its_gradient():
    turn = custom_op("rules::turn", PROGRAM.kernel("transpose"), Grid(1, 8), outputs={"to": (8, 1)})
    turn.register_autograd(lambda context, gradient: gradient.T)
    x, weight = normal(1, 8, requires_grad=True), normal(8, 1)
    (turn(x) * weight).sum().backward()
    assert torch.equal(x.grad, weight.T)


@every_way
def test_a_tangent_is_never_dropped(way):
    x = normal()
    with forward_ad.dual_level():
        assert_right(way, WAYS[way][0], x)
        with pytest.raises(mosaic.ArgumentError, match="forward-mode tangent"):
            WAYS[way][0](forward_ad.make_dual(x, x))
    with pytest.raises(mosaic.ArgumentError, match=r"forward-mode tangent|no memory of its own"):
        torch.func.jvp(WAYS[way][0], (x,), (x,))


@without_gradient
def test_torch_func_gets_no_wrong_gradient(way):
    with pytest.raises(mosaic.Error, match=r"has no gradient|no memory of its own"):
        torch.func.grad(lambda x: (x + WAYS[way][0](x)).sum())(normal())


@every_writer
def test_a_write_bumps_the_version_and_a_read_does_not(way):
    x, y, weight = normal(), normal(), normal(requires_grad=True)
    of_read, of_written = (weight * x).sum(), (weight * y).sum()
    WRITERS[way][0](x, y[:])
    of_read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_written.backward()


@every_writer
def test_what_is_written_loses_its_old_gradient_and_no_leaf_is_written(way):
    leaf = normal(2, 8, requires_grad=True)
    before, later = leaf.detach().clone(), leaf * 2
    with pytest.raises(mosaic.ArgumentError, match="leaf tensor that requires grad"):
        WRITERS[way][0](normal(), leaf[0])
    assert torch.equal(leaf, before)
    WRITERS[way][0](normal(), later[0])
    with pytest.raises(mosaic.Error, match="has no gradient"):
        later.sum().backward()


@every_way
def test_inference_mode(way):
    with torch.inference_mode():
        assert_right(way, WAYS[way][0], normal())


def test_an_unmarked_parameter_counts_as_written():
    x, y = normal(), normal()
    UNMARKED.kernel("saxpy").launch(GRID, 1.0, x, y)
    assert min(x._version, y._version) > 0


def test_an_operator_changes_only_its_updates():
    x, y = torch.ones(16, device=DEVICE)[8:], normal()
    custom_op("rules::unmarked", UNMARKED.kernel("saxpy"), GRID, updates=["x"])(1.0, y, x)
    assert x.tolist() == [1] * 8


@every_way
def test_the_negative_bit_is_read(way):
    assert_right(way, WAYS[way][0], torch._neg_view(normal()))


@every_writer
def test_the_negative_bit_is_not_written(way):
    with pytest.raises(mosaic.ArgumentError, match="negated view"):
        WRITERS[way][0](normal(), torch._neg_view(normal()))


def test_the_conjugate_bit():
    z = torch.complex(normal(), normal()).conj()
    torch.testing.assert_close(kernels.softmax(z.imag), z.imag.softmax(-1))
    with pytest.raises(mosaic.ArgumentError, match="no kernel takes its element type"):
        kernels.softmax(z)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda function, x: make_fx(lambda x: function(x))(x),
    "make_fx, symbolic": lambda function, x: make_fx(lambda x: function(x), tracing_mode="symbolic")(x),
    "make_fx, before dispatch": lambda function, x: make_fx(lambda x: function(x), pre_dispatch=True)(x),
    "jit.trace": lambda function, x: torch.jit.trace(lambda x: function(x), x, check_trace=False),
    "export": lambda function, x: torch.export.export(Module(function), (x,)).run_decompositions().module(),
}


@every_way
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_has_the_call_or_is_refused(way, tracer):
    if way in DIRECT:
        with pytest.raises(mosaic.ArgumentError, match=r"PyTorch is tracing.*custom_op"):
            TRACERS[tracer](WAYS[way][0], normal())
    else:
        assert_right(way, TRACERS[tracer](WAYS[way][0], normal()), normal())


@every_way
def test_torch_compile(way):
    function = compiled(lambda x: WAYS[way][0](x * 2 / 2) + 0, fullgraph=way in OPERATORS)
    for _ in range(2):
        assert_right(way, function, normal())


def test_every_operation_of_the_library_compiles_into_one_graph():
    def all_of_them(x, q, labels):
        packed, scales = kernels.quantize_int4(x, 32)
        sums = q.new_empty(q.shape[:3], dtype=torch.float32)
        return [
            kernels.gemm(x, x.T, bias=x[0, :4], activation="relu"),
            kernels.attention(q, q, q, scale=0.1, log_sum_exp=sums),
            sums,
            kernels.rms_norm(x, x[0]),
            kernels.layer_norm(x, None, x[0], epsilon=1),
            kernels.cross_entropy(x, labels),
            kernels.gemv(x, x[0]),
            kernels.gemv_int4(packed, scales, x[0]),
            kernels.decode_attention(q[:, :, 0], q, q),
        ]

    x = normal(4, 64, dtype=torch.float16)
    inputs = (x, x[None, None].clone(), torch.arange(4, device=DEVICE))
    torch.testing.assert_close(compiled(all_of_them, fullgraph=True)(*inputs), all_of_them(*inputs), rtol=0, atol=0)


def test_a_mode_that_only_watches_changes_nothing():
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False):
        for way, (function, _) in WAYS.items():
            assert_right(way, function, normal())


@every_way
def test_tensors_with_no_values(way):
    with FakeTensorMode():
        fake = torch.empty(8, device=DEVICE)
    for x in (fake, torch.empty(8, device="meta")):
        if way in DIRECT:
            with pytest.raises(mosaic.ArgumentError, match="no memory of its own"):
                WAYS[way][0](x)
        else:
            y = WAYS[way][0](x)
            assert (type(y), y.shape, y.device) == (type(x), x.shape, x.device)


@pytest.mark.parametrize("way", ["custom_op", "kernels"])
def test_a_meta_input_does_not_leave_a_real_result_unwritten(way):
    with pytest.raises(mosaic.ArgumentError, match="must be on one device"):
        WRITERS[way][0](torch.empty(8, device="meta"), normal())


@every_way
def test_subclasses(way):
    class Tagged(torch.Tensor):
        pass

    assert_right(way, WAYS[way][0], normal().as_subclass(Tagged))
    pair = TwoTensor(normal(), normal())
    if way in DIRECT:
        with pytest.raises(mosaic.ArgumentError, match="`TwoTensor` that wraps another tensor"):
            WAYS[way][0](pair)
    else:
        result = WAYS[way][0](pair)
        torch.testing.assert_close([result.a, result.b], [WAYS[way][1](half) for half in (pair.a, pair.b)])


@every_writer
@pytest.mark.parametrize("start", [0, 8])
def test_freed_storage_is_refused(way, start):
    freed = normal(16)[start : start + 8]
    freed.untyped_storage().resize_(0)
    for x, y in [(freed, normal()), (normal(), freed)]:
        with pytest.raises(mosaic.ArgumentError, match="storage has been freed"):
            WRITERS[way][0](x, y)


@every_writer
def test_a_sparse_tensor_is_refused(way):
    with pytest.raises(mosaic.ArgumentError, match="only dense tensors"):
        WRITERS[way][0](normal().to_sparse(), normal())


@every_way
def test_vmap(way):
    if way in DIRECT:
        with pytest.raises(mosaic.ArgumentError, match="no memory of its own"):
            torch.vmap(WAYS[way][0])(normal(3, 8))
    else:
        assert_right(way, torch.vmap(WAYS[way][0]), normal(3, 8))


def test_vmap_does_not_write_one_result_for_every_row():
    y = normal()
    with pytest.raises(mosaic.ArgumentError, match="must also map over `out`"):
        torch.vmap(lambda x: kernels.softmax(x, out=y))(normal(3, 8))


@pytest.mark.parametrize("way", ["launch", "kernels"])
def test_a_result_that_overlaps_an_input_is_refused(way):
    x = normal(12)
    with pytest.raises(mosaic.ArgumentError, match="overlaps"):
        WRITERS[way][0](x[:8], x[4:])


def test_an_input_that_overlaps_an_update_is_read_first():
    x = normal(12)
    expected = torch.cat([x[:4], x[4:] + 2 * x[:8]])
    update(2.0, x[:8], x[4:])
    torch.testing.assert_close(x, expected)
