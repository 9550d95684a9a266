// Two products in a row on the tensor cores, at the edges of their matrices.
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
#rows_by_rows = {iterator_types = ["parallel", "parallel", "reduction"], indexing_maps = [
  affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]}
#transposed = {iterator_types = ["parallel", "parallel", "reduction"], indexing_maps = [
  affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (n, m)>]}
!V = vector<16x16xf32>
!H = vector<16x16xf16>
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = arith.constant 37 : index
  %columns = arith.constant 13 : index
  %pad = arith.constant 0.0 : f32
  %zeros = arith.constant dense<0.0> : !V
  %a = call @matrix(%rows, %columns) : (index, index) -> !M
  %out = call @matrix(%rows, %columns) : (index, index) -> !M
  // remark: in blocks of 32x1x1
  scf.forall (%i) = (0) to (%rows) step (16) {
    %own = vector.transfer_read %a[%i, %c0], %pad : !M, !V
    %first = vector.transfer_read %a[%c1, %c0], %pad : !M, !V
    %row = vector.transfer_read %a[%c0, %c0], %pad : !M, vector<16xf32>
    %bias = vector.broadcast %row : vector<16xf32> to !V
    // remark: by a warp without the tensor cores
    %scores = vector.contract #rows_by_rows %own, %first, %bias : !V, !V into !V
    %positive = arith.maximumf %scores, %zeros : !V
    %narrow = arith.truncf %positive : !V to !H
    %values = arith.truncf %first : !V to !H
    %left = arith.extf %narrow : !H to !V
    %right = arith.extf %values : !H to !V
    // remark: on the tensor cores
    %mixed = vector.contract #transposed %left, %right, %zeros : !V, !V into !V
    %result = vector.transpose %mixed, [1, 0] : !V to !V
    vector.transfer_write %result, %out[%i, %c0] : !V, !M
  }
  call @show(%out) : (!M) -> ()
  return
}
