"""The exceptions, which the extension makes by name."""


class Error(RuntimeError):
    """Any failure. `status` is its code, which is CUDA's where the driver refused, and `kernel` names the kernel."""

    __module__ = "mosaic"

    def __init__(self, message: str, status: int = 0, status_name: str | None = None, kernel: str | None = None):
        super().__init__(message)
        self.status = status
        self.status_name = status_name
        self.kernel = kernel


class ArgumentError(Error, TypeError, ValueError):
    """An argument has the wrong type, device, rank, size, strides or value. Nothing was launched."""

    __module__ = "mosaic"


class CompileError(Error):
    """The program did not compile. The message has the file, the line and the column."""

    __module__ = "mosaic"


def invalid(kernel: str, message: str) -> ArgumentError:
    """The error that the extension would raise for a bad argument of this kernel."""
    return ArgumentError(f"kernel `{kernel}`: {message}", 10_001, "MOSAIC_ERROR_INVALID_ARGUMENT", kernel)


def no_gradient_error(kernel: str) -> Error:
    """What a backward pass raises when it reaches a result of this kernel."""
    message = (
        f"kernel `{kernel}` has no gradient, and the backward pass needs one; give it one in a "
        "`torch.autograd.Function`, or call it on detached tensors or under `torch.no_grad()`"
    )
    return Error(message, 801, "CUDA_ERROR_NOT_SUPPORTED", kernel)


def uncompilable(message: str) -> CompileError:
    """The error for a program that is refused before the compiler sees it."""
    return CompileError(message, 10_007, "MOSAIC_ERROR_COMPILE_FAILED")
