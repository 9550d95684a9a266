# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def cross_entropy(logits, targets, losses, gradients, CLASSES: tl.constexpr, N: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    x, dx, target = logits + row * CLASSES, gradients + row * CLASSES, tl.load(targets + row).to(tl.int32)
    greatest, total = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, CLASSES, N):
        values = tl.load(x + start + i, start + i < CLASSES, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        raised = tl.maximum(greatest, tl.max(values) * 1.4426950408889634)
        total = total * tl.exp2(greatest - raised) + tl.sum(tl.exp2(values * 1.4426950408889634 - raised))
        greatest = raised
    whole = greatest + tl.log2(total)
    tl.store(losses + row, whole * 0.6931471805599453 - tl.load(x + target).to(tl.float32))
    for start in range(0, CLASSES, N):
        values = tl.load(x + start + i, start + i < CLASSES, eviction_policy="evict_first").to(tl.float32)
        slopes = tl.exp2(values * 1.4426950408889634 - whole) - tl.where(start + i == target, 1.0, 0.0)
        tl.store(dx + start + i, slopes, start + i < CLASSES, eviction_policy="evict_first")
