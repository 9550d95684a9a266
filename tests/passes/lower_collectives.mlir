// passes: mosaic-lower-collectives,canonicalize,cse
// An i32 sum is one instruction, and only the first lane of a warp stores it.
gpu.module @m {
  gpu.func @k(%x: i32, %out: memref<i32>) kernel attributes {known_block_size = array<i32: 96, 1, 1>} {
    %sum = gpu.all_reduce add %x uniform {} : (i32) -> i32
    memref.store %sum, %out[] : memref<i32>
    gpu.return
  }
}
