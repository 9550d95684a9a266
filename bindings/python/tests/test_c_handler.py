"""The C library's XLA handler, called as a program with its own XLA would, from the layout in docs/embedding.md."""

import ctypes
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ON_GPU, PROGRAM

LIBRARY = os.environ.get("MOSAIC_C_LIBRARY")


@pytest.mark.skipif(not LIBRARY, reason="MOSAIC_C_LIBRARY does not name libmosaic_c.so")
def test_a_custom_call_made_by_hand():
    get, handler, platform = ctypes.CDLL(LIBRARY).mosaic_xla_handler, ctypes.c_void_p(), ctypes.c_char_p()
    assert get(b"rocm", 0, ctypes.byref(handler), ctypes.byref(platform)) == 10001
    assert get(b"gpu" if ON_GPU else b"cpu", 0, ctypes.byref(handler), ctypes.byref(platform)) == 0
    stages = dict.fromkeys(["instantiate", "initialize", "execute"], jax.ffi.pycapsule(handler))
    jax.ffi.register_ffi_target("from_c", stages, platform=platform.value.decode())

    x = jnp.arange(64, dtype=jnp.float32)
    call = jax.ffi.ffi_call("from_c", jax.typeof(x))
    start = [1, 0, 2, 1, 1, 32, 1, 1, 0, 0, 0, 0, 0]
    two, operand_0, result_0_from_operand_1 = [0, 0x40000000], [1, 0], [3, 1 << 32]
    launch = np.array(start + two + operand_0 + result_0_from_operand_1, np.uint64)
    np.testing.assert_array_equal(call(x, x + 1, artifact=PROGRAM.to_bytes(), launch=launch), 3 * x + 1)
    with pytest.raises(Exception, match="`launch` is damaged"):
        call(x, x, artifact=PROGRAM.to_bytes(), launch=launch[:-1]).block_until_ready()
