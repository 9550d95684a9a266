// passes: mosaic-lower-tiles,canonicalize,cse
// The kernel gains a tensor map, sets its barrier up first, and moves two panels with two copies.
!tile = !mosaic.shared<tensor<8x64xf32>>
gpu.module @m {
  gpu.func @k(%from: memref<100x64xf32>) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
    %c0 = arith.constant 0 : index
    %tile = "mosaic.shared_alloc"() : () -> !tile
    %full = "mosaic.barrier_alloc"() {count = 1, arrivals = 1} : () -> !mosaic.barriers
    "mosaic.tma_load"(%tile, %full, %c0, %from, %c0, %c0) {scope = "warp"} : (!tile, !mosaic.barriers, index, memref<100x64xf32>, index, index) -> ()
    gpu.return
  }
}
