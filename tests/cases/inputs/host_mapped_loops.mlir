// The host's loops with mappings.
!M = memref<?x?xf32>
func.func private @matrix(%rows: index, %columns: index) -> !M {
  %m = gpu.alloc host_shared (%rows, %columns) : !M
  affine.for %i = 0 to %rows {
    affine.for %j = 0 to %columns {
      %n = affine.apply affine_map<(i, j) -> ((i * 5 + j * 3) mod 7 - 3)>(%i, %j)
      %w = arith.index_cast %n : index to i32
      %x = arith.sitofp %w : i32 to f32
      memref.store %x, %m[%i, %j] : !M
    }
  }
  return %m : !M
}
// Prints a number that depends on each element and its place.
func.func private @show(%m: !M) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %factor = arith.constant 31 : i32
  %rows = memref.dim %m, %c0 : !M
  %columns = memref.dim %m, %c1 : !M
  %hash = scf.for %i = %c0 to %rows step %c1 iter_args(%outer = %zero) -> i32 {
    %row = scf.for %j = %c0 to %columns step %c1 iter_args(%h = %outer) -> i32 {
      %x = memref.load %m[%i, %j] : !M
      %w = arith.fptosi %x : f32 to i32
      %scaled = arith.muli %h, %factor : i32
      %next = arith.addi %scaled, %w : i32
      scf.yield %next : i32
    }
    scf.yield %row : i32
  }
  vector.print %hash : i32
  return
}
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = arith.constant 12 : index
  %columns = arith.constant 70 : index
  %one = arith.constant 1.0 : f32
  %a = call @matrix(%rows, %columns) : (index, index) -> !M
  // remark: in blocks of 35x5x1
  scf.forall (%i, %half) in (%rows, 2) {
    %shared = memref.alloc() : memref<35xf32>
    %first = affine.apply affine_map<(half) -> (half * 35)>(%half)
    %x = memref.load %a[%i, %first] : !M
    %more = arith.addf %x, %one : f32
    memref.store %more, %a[%i, %first] : !M
    %next = arith.addi %first, %c1 : index
    %old = memref.atomic_rmw addf %one, %a[%i, %next] : (f32, !M) -> f32
    scf.forall (%j) in (35) {
      %at = arith.addi %first, %j : index
      %y = memref.load %a[%i, %at] : !M
      memref.store %y, %shared[%j] : memref<35xf32>
    } {mapping = [#gpu.thread<x>]}
    scf.forall (%j, %k) in (5, 7) {
      %from = affine.apply affine_map<(j, k) -> (k * 5 + j)>(%j, %k)
      %to = affine.apply affine_map<(j, k, first) -> (first + j * 7 + k)>(%j, %k, %first)
      %y = memref.load %shared[%from] : memref<35xf32>
      memref.store %y, %a[%i, %to] : !M
    } {mapping = [#gpu.thread<y>, #gpu.thread<x>]}
  } {mapping = [#gpu.block<y>, #gpu.block<x>]}
  call @show(%a) : (!M) -> ()

  // Warps with memory of their own, on memory of the host.
  %b = memref.alloc(%rows, %columns) : !M
  memref.copy %a, %b : !M to !M
  // remark: in blocks of 128x1x1
  scf.forall (%block) in (3) {
    scf.forall (%warp) in (4) {
      %i = affine.apply affine_map<(block, warp) -> (block * 4 + warp)>(%block, %warp)
      %own = memref.alloc() : memref<70xf32>
      %row = memref.subview %b[%i, 0] [1, 70] [1, 1] : !M to memref<70xf32, strided<[1], offset: ?>>
      memref.copy %row, %own : memref<70xf32, strided<[1], offset: ?>> to memref<70xf32>
      scf.forall (%j) in (70) {
        %mirror = affine.apply affine_map<(j) -> (69 - j)>(%j)
        %x = memref.load %own[%mirror] : memref<70xf32>
        memref.store %x, %row[%j] : memref<70xf32, strided<[1], offset: ?>>
      } {mapping = [#gpu.lane<linear_dim_0>]}
    } {mapping = [#gpu.warp<linear_dim_0>]}
  } {mapping = [#gpu.block<linear_dim_0>]}
  call @show(%b) : (!M) -> ()

  // remark: in blocks of 70x12x1
  scf.forall (%i, %j) in (%rows, %columns) {
    %x = memref.load %a[%i, %j] : !M
    %y = memref.load %b[%i, %j] : !M
    %z = arith.mulf %x, %y : f32
    memref.store %z, %a[%i, %j] : !M
  } {mapping = [#gpu.thread<y>, #gpu.thread<x>]}
  call @show(%a) : (!M) -> ()

  // remark: in blocks of 70x1x1
  scf.parallel (%i) = (%c0) to (%rows) step (%c1) {
    scf.parallel (%j) = (%c0) to (%columns) step (%c1) {
      %x = memref.load %a[%i, %j] : !M
      %y = arith.addf %x, %one : f32
      memref.store %y, %a[%i, %j] : !M
    } {mapping = [#gpu.loop_dim_map<processor = thread_x, map = (d0) -> (d0), bound = (d0) -> (d0)>]}
  } {mapping = [#gpu.loop_dim_map<processor = block_x, map = (d0) -> (d0), bound = (d0) -> (d0)>]}
  call @show(%a) : (!M) -> ()
  return
}
