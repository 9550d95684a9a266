// passes: mosaic-plan-params,mosaic-retype-nvgpu,gpu.module(convert-gpu-to-nvvm),mosaic-apply-params,mosaic-finish-kernels
// Promises land on the aligned pointer, a tensor map goes by value, and the name suits PTX.
!map = !nvgpu.tensormap.descriptor<tensor = memref<8x8xf32, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
gpu.module @m {
  gpu.func @"2.step"(%x: memref<f32> {mosaic.access = "read", mosaic.align = 16}, %map: !map) kernel {
    gpu.return
  }
}
