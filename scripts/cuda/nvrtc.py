"""From CUDA C++ to PTX, with the NVRTC and the headers of NVIDIA's wheels."""

import importlib
from collections.abc import Sequence
from pathlib import Path


def to_ptx(source: str, name: str, arch: str = "90a", options: Sequence[str] = (), names: Sequence[str] = ()) -> str:
    """`names` are the instances of templates to compile."""
    nvrtc, wheels = importlib.import_module("cuda.bindings.nvrtc"), importlib.import_module("nvidia")
    folders = [Path(root, "cu13/include", part) for root in wheels.__path__ for part in ("", "cccl")]
    flags = [
        f"-arch=compute_{arch}",
        "-std=c++17",
        "-lineinfo",
        "--device-int128",
        *options,
        *(f"-I{folder}" for folder in folders),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    for instance in names:
        nvrtc.nvrtcAddNameExpression(program, instance.encode())
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    kind = "ProgramLog" if status else "PTX"
    text = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    if status:
        raise RuntimeError(text.decode())
    return text.decode().rstrip("\0")
