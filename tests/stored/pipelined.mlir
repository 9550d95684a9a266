// A loop that gets producer warps, and tensor maps that a launch may do without.
gpu.module @kernels {
  gpu.func @square(%a: memref<64x?xf16, strided<[?, 1]>> {mosaic.access = "read"},
                   %c: memref<64x64xf32> {mosaic.access = "write"}) kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %step = arith.constant 16 : index
    %fill = arith.constant 0.0 : f16
    %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
    %depth = memref.dim %a, %c1 : memref<64x?xf16, strided<[?, 1]>>
    %all = scf.for %k = %c0 to %depth step %step iter_args(%sums = %zeros) -> tensor<64x64xf32> {
      %left = "mosaic.load"(%a, %fill, %c0, %k) : (memref<64x?xf16, strided<[?, 1]>>, f16, index, index) -> tensor<64x16xf16>
      %right = "mosaic.transpose"(%left) : (tensor<64x16xf16>) -> tensor<16x64xf16>
      %more = "mosaic.dot"(%left, %right, %sums) : (tensor<64x16xf16>, tensor<16x64xf16>, tensor<64x64xf32>) -> tensor<64x64xf32>
      scf.yield %more : tensor<64x64xf32>
    }
    "mosaic.store"(%all, %c, %c0, %c0) : (tensor<64x64xf32>, memref<64x64xf32>, index, index) -> ()
    gpu.return
  }
}
