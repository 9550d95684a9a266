// passes: mosaic-describe
// An attribute that is misused is an error.
gpu.module @m {
  gpu.func @k(%x: memref<?xf32> {mosaic.align = 24}) kernel {
    gpu.return
  }
}
