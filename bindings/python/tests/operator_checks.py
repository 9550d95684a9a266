"""What every operator must pass, the library's and a user's alike."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from conftest import ON_GPU
from torch.utils._python_dispatch import TorchDispatchMode

from mosaic import _operator, _torch_library
from mosaic._dlpack import dtype_name

DEVICE = "cuda" if ON_GPU else "cpu"


def operator_of(function):
    found = []
    _operator.for_each(lambda operator: found.append(operator) if operator.function is function else None)
    return found[0]


def listed(results):
    return [] if results is None else list(results) if isinstance(results, tuple) else [results]


def flipped(tensor):
    """PyTorch cannot flip fp8."""
    return tensor[..., torch.arange(tensor.shape[-1] - 1, -1, -1)]


def compiled(function, **options):
    return torch.compile(function, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True, **options)


class Case:
    """A sample of one operator, with what its reference gives."""

    def __init__(self, function, sample):
        self.function, self.sample, self.operator = function, sample, operator_of(function)
        schema = self.operator.schema
        self.tensors = {name: it for name, it in sample.arguments.items() if isinstance(it, torch.Tensor)}
        self.updated = [schema.names[at] for at in schema.updated if schema.names[at] in self.tensors]
        floats = [name for name, it in self.tensors.items() if it.is_floating_point()]
        has_gradient = self.operator.gradient is not None and not self.updated
        self.variables = [name for name in floats if has_gradient and name not in sample.constants]
        is_narrow = any(self.tensors[name].element_size() < 4 for name in floats)
        self.tolerance = sample.tolerance or (2e-2 if is_narrow else 2e-5)
        wide = self.arguments("cpu", lambda it: it.double() if it.is_floating_point() else it)
        self.expected = self.outcome(sample.reference, wide)

    def arguments(self, device=DEVICE, convert=lambda it: it):
        tensors = {name: convert(it.clone()).to(device) for name, it in self.tensors.items()}
        return self.sample.arguments | {name: it.requires_grad_(name in self.variables) for name, it in tensors.items()}

    def outcome(self, function, arguments):
        """The results, the updated tensors, and the gradients of a sum of the results with fixed weights."""
        results = listed(function(**arguments))
        found = results + [arguments[name] for name in self.updated]
        if self.variables:
            loss = sum((it * weights(it.shape).to(it.device)).sum() for it in results if it.requires_grad)
            found += torch.autograd.grad(loss, [arguments[name] for name in self.variables])
        return [it.detach().cpu() for it in found]

    def check(self, found):
        assert len(found) == len(self.expected)
        for index, (got, expected) in enumerate(zip(found, self.expected, strict=True)):
            self.compare(got, expected, f"value {index} of {len(found)}")

    def compare(self, got, expected, what):
        is_inexact = expected.is_floating_point() and expected.numel()
        allowed = self.tolerance * expected.double().nan_to_num(0, 0, 0).abs().max().item() if is_inexact else 0
        torch.testing.assert_close(
            got.double(), expected.double(), rtol=0, atol=allowed, msg=lambda it: f"{what}: {it}"
        )

    def check_eager(self):
        self.check(self.outcome(self.function, self.arguments()))

    def check_compiled(self):
        torch.compiler.reset()
        self.check(self.outcome(compiled(self.function, dynamic=True), self.arguments()))

    def check_registration(self):
        """`opcheck`, of the operator and of its backward operator."""
        with _Calls(self.operator.namespace) as calls:
            self.outcome(self.function, self.arguments())
        assert len(calls.seen) >= 1 + bool(self.variables)
        for index, (overload, args) in enumerate(calls.seen):
            names = [argument.name for argument in overload._schema.arguments]
            args = [
                it.detach().clone().requires_grad_(index == 0 and name in self.variables)
                if isinstance(it, torch.Tensor)
                else it
                for name, it in zip(names, args, strict=False)
            ]
            # A saved tensor that is asked for counts as a result, whose cotangent the gradient may not take.
            # PyTorch's test of the schema multiplies each argument, which it cannot do in fp8.
            has_fp8 = any(isinstance(it, torch.Tensor) and it.dtype == torch.float8_e4m3fn for it in args)
            tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
            own = args[: len(self.operator.schema.arguments)] if index == 0 else args
            torch.library.opcheck(overload, own, test_utils=tests + ["test_schema"] * (not has_fp8))

    def check_splits(self):
        """Each way to split that the schemas declare, of both passes, gives the whole call's results."""
        with _Calls(self.operator.namespace) as calls:
            self.outcome(self.function, self.arguments())
        gradient = self.operator.gradient
        for operator, (_, args) in zip([self.operator, gradient and gradient.backward], calls.seen, strict=False):
            values, save = _torch_library.unpack(operator, args)
            tensors = {at: it.detach() for at, it in enumerate(values) if isinstance(it, torch.Tensor)}
            described = [(dtype_name(it.dtype), it.shape, ()) if at in tensors else it for at, it in enumerate(values)]

            def run(parts, operator=operator, values=values, save=save):
                own = [parts[at].clone() if at in parts else it for at, it in enumerate(values)]
                results = operator.run(own, save)
                return [own[at] if at in operator.schema.updated else it for at, it in enumerate(results)]

            whole = run(tensors)
            for axes in operator.native.splits(tuple(described), save):
                split = {at: it for at, it in tensors.items() if axes[at] is not None}
                if not split or any(it.shape[axes[at]] % 2 for at, it in split.items()):
                    continue
                halves = [
                    run(tensors | {at: it.chunk(2, axes[at])[half] for at, it in split.items()}) for half in (0, 1)
                ]
                for axis, expected, *parts in zip(axes, whole, *halves, strict=True):
                    if expected is not None:
                        self.compare(sum(parts) if axis is None else torch.cat(parts, axis), expected, f"split {axes}")

    def check_vmap(self):
        """A batch of two in the first tensor and in those that are updated, against a call for each."""
        arguments = {name: it.detach() if name in self.tensors else it for name, it in self.arguments().items()}
        names = list(dict.fromkeys([next(iter(self.tensors)), *self.updated]))
        batches = [torch.stack([arguments[name], flipped(arguments[name])]) for name in names]

        def call(*row):
            return tuple(listed(self.function(**arguments | dict(zip(names, row, strict=True)))))

        rows = [call(*(batch[row].clone() for batch in batches)) for row in range(2)]
        for got, expected in zip(torch.vmap(call)(*batches), zip(*rows, strict=True), strict=True):
            self.compare(got, torch.stack(expected), "vmap")

    def check_jax(self):
        def loss(variables, others):
            results = listed(self.function(**self.sample.arguments | variables | others))
            floats = [it for it in results if jnp.issubdtype(it.dtype, jnp.floating)]
            return sum((it.astype(float) * weights(it.shape).numpy()).sum() for it in floats), results

        with jax.enable_x64():
            others = {name: to_jax(it) for name, it in self.tensors.items()}
            variables = {name: others.pop(name) for name in self.variables}
            if variables:
                gradients, results = jax.jit(jax.grad(loss, has_aux=True))(variables, others)
                results += [gradients[name] for name in self.variables]
            else:
                results = jax.jit(loss)(variables, others)[1]
        self.check([torch.tensor(np.asarray(it).astype(np.float64)) for it in results])


def weights(shape):
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(1)).bfloat16().float()


def to_jax(tensor):
    wide = tensor.float() if tensor.is_floating_point() else tensor
    return jnp.asarray(wide.numpy()).astype(str(tensor.dtype).removeprefix("torch."))


class _Calls(TorchDispatchMode):
    def __init__(self, namespace):
        super().__init__()
        self.namespace, self.seen = namespace, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == self.namespace:
            self.seen.append((function, args))
        return function(*args, **kwargs or {})
