// Parallel loops that the host keeps, since their answers depend on the order of their iterations.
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
func.func private @shift(%from: !M, %to: !M) {
  // remark: on the CPU whenever two of its memrefs are one
  affine.parallel (%j) = (1) to (70) {
    %x = affine.load %from[5, %j - 1] : !M
    affine.store %x, %to[5, %j] : !M
  }
  return
}
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %size = arith.constant 70 : index
  %a = call @matrix(%size, %size) : (index, index) -> !M
  %b = call @matrix(%size, %size) : (index, index) -> !M
  // remark: runs on the CPU: one iteration
  scf.parallel (%j) = (%c1) to (%size) step (%c1) {
    %before = arith.subi %j, %c1 : index
    %x = memref.load %a[%c0, %before] : !M
    %y = memref.load %a[%c0, %j] : !M
    %sum = arith.addf %x, %y : f32
    memref.store %sum, %a[%c0, %j] : !M
  }
  // remark: runs on the CPU: one iteration
  scf.forall (%i, %j) in (70, 70) {
    %x = memref.load %a[%i, %j] : !M
    %y = memref.load %a[%i, %c3] : !M
    %sum = arith.addf %x, %y : f32
    memref.store %sum, %a[%i, %c3] : !M
  }
  // remark: runs on the CPU: one iteration
  scf.forall (%i, %j) in (30, 30) {
    %at = arith.addi %i, %j : index
    %x = arith.index_cast %i : index to i32
    %y = arith.sitofp %x : i32 to f32
    memref.store %y, %a[%c1, %at] : !M
  }
  // remark: runs on the CPU: one iteration
  scf.forall (%j) in (70) {
    %bin = arith.remui %j, %c3 : index
    %x = memref.load %a[%c3, %bin] : !M
    %z = arith.negf %x : f32
    memref.store %z, %a[%c3, %bin] : !M
  }
  // remark: runs on the CPU: one iteration
  scf.forall (%j) in (70) {
    %third = arith.divui %j, %c3 : index
    %x = memref.load %b[%c0, %j] : !M
    memref.store %x, %a[%c0, %third] : !M
  }
  call @shift(%a, %b) : (!M, !M) -> ()
  call @shift(%a, %a) : (!M, !M) -> ()
  call @show(%a) : (!M) -> ()
  call @show(%b) : (!M) -> ()
  // remark: only the host can run
  scf.forall (%i) in (2) { vector.print %i : index }
  %own = memref.alloc(%size, %size) : !M
  %one = arith.constant 1.0 : f32
  // remark: may be the host's memory
  affine.parallel (%i, %j) = (0, 0) to (70, 70) { affine.store %one, %own[%i, %j] : !M }
  call @show(%own) : (!M) -> ()
  return
}
