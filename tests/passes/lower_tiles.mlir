// passes: mosaic-lower-tiles,canonicalize,cse
// A helper is inlined, and a loop carries the two scalars that each lane holds. The sum is one addition and five shuffles.
!tile = tensor<1x64xi32, #mosaic.warp>
gpu.module @m {
  func.func @double(%x: !tile) -> !tile {
    %twice = arith.addi %x, %x : !tile
    return %twice : !tile
  }
  gpu.func @k(%rounds: index, %out: memref<i32>) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
    %first = "mosaic.iota"() {axis = 1} : () -> !tile
    %last = affine.for %round = 0 to %rounds iter_args(%x = %first) -> !tile {
      %next = func.call @double(%x) : (!tile) -> !tile
      affine.yield %next : !tile
    }
    %sum = "mosaic.reduce"(%last) {kind = "add", axis = 1} : (!tile) -> tensor<1x1xi32, #mosaic.warp>
    %scalar = "mosaic.to_scalar"(%sum) : (tensor<1x1xi32, #mosaic.warp>) -> i32
    memref.store %scalar, %out[] : memref<i32>
    gpu.return
  }
}
