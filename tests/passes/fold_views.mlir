// passes: mosaic-fold-views
// A fixed leading axis becomes a part of the origin. A range of the tile's own axes keeps its view, whose edge masks the tile.
gpu.module @m {
  gpu.func @k(%x: memref<4x64x64xf32>, %i: index) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
    %zero = arith.constant 0.0 : f32
    %matrix = memref.subview %x[2, 0, 0] [1, 64, 64] [1, 1, 1] : memref<4x64x64xf32> to memref<64x64xf32, strided<[64, 1], offset: 8192>>
    %rows = memref.subview %x[1, 0, 0] [1, 40, 64] [1, 1, 1] : memref<4x64x64xf32> to memref<40x64xf32, strided<[64, 1], offset: 4096>>
    %tile = "mosaic.load"(%matrix, %zero, %i, %i) {padded} : (memref<64x64xf32, strided<[64, 1], offset: 8192>>, f32, index, index) -> tensor<8x8xf32>
    "mosaic.store"(%tile, %rows, %i, %i) : (tensor<8x8xf32>, memref<40x64xf32, strided<[64, 1], offset: 4096>>, index, index) -> ()
    gpu.return
  }
}
