// The host's parallel loops, as launches.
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
func.func private @twice(%x: f32) -> f32 {
  %y = arith.addf %x, %x : f32
  return %y : f32
}
memref.global "private" constant @weights : memref<3xf32> = dense<[1.0, -2.0, 4.0]>
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %rows = arith.constant 37 : index
  %columns = arith.constant 150 : index
  %zero = arith.constant 0.0 : f32
  %a = call @matrix(%rows, %columns) : (index, index) -> !M
  %b = call @matrix(%rows, %columns) : (index, index) -> !M
  %c = call @matrix(%rows, %rows) : (index, index) -> !M

  // The contiguous axis comes first, and has a start and a step.
  // remark: a thread for each iteration
  scf.parallel (%j, %i) = (%c1, %c0) to (%columns, %rows) step (%c2, %c1) {
    %x = memref.load %a[%i, %j] : !M
    %y = memref.load %b[%i, %j] : !M
    %z = func.call @twice(%x) : (f32) -> f32
    %sum = arith.addf %y, %z : f32
    memref.store %sum, %b[%i, %j] : !M
  }
  call @show(%b) : (!M) -> ()

  // remark: a thread for each iteration
  affine.parallel (%i) = (0) to (37) {
    affine.parallel (%j) = (0) to (37) {
      affine.for %k = 0 to 150 {
        %x = affine.load %a[%i, %k] : !M
        %y = affine.load %b[%j, %k] : !M
        %old = affine.load %c[%i, %j] : !M
        %product = arith.mulf %x, %y : f32
        %new = arith.addf %old, %product : f32
        affine.store %new, %c[%i, %j] : !M
      }
    }
  }
  call @show(%c) : (!M) -> ()

  // A block for each row: a reduction, a temporary of a dynamic size, a store and a loop.
  // remark: a block for each iteration
  scf.forall (%i) in (%rows) {
    %own = memref.alloc(%columns) : memref<?xf32>
    %total = scf.parallel (%j) = (%c0) to (%columns) step (%c1) init (%zero) -> f32 {
      %x = memref.load %b[%i, %j] : !M
      memref.store %x, %own[%j] : memref<?xf32>
      scf.reduce(%x : f32) {
      ^bb0(%left: f32, %right: f32):
        %sum = arith.addf %left, %right : f32
        scf.reduce.return %sum : f32
      }
    }
    %first = memref.load %own[%c0] : memref<?xf32>
    %more = arith.addf %first, %total : f32
    memref.store %more, %own[%c0] : memref<?xf32>
    scf.forall (%j) in (%columns) {
      %mirror = affine.apply affine_map<(j) -> (149 - j)>(%j)
      %x = memref.load %own[%mirror] : memref<?xf32>
      memref.store %x, %b[%i, %j] : !M
    }
    memref.dealloc %own : memref<?xf32>
  }
  call @show(%b) : (!M) -> ()

  // Tiles with remainders, with linalg inside.
  // remark: a block for each iteration
  scf.forall (%i, %j) = (0, 0) to (37, 150) step (8, 64) {
    %height = affine.min affine_map<(i) -> (8, 37 - i)>(%i)
    %width = affine.min affine_map<(j) -> (64, 150 - j)>(%j)
    %x = memref.subview %a[%i, %j] [%height, %width] [1, 1] : !M to memref<?x?xf32, strided<[?, 1], offset: ?>>
    %y = memref.subview %b[%i, %j] [%height, %width] [1, 1] : !M to memref<?x?xf32, strided<[?, 1], offset: ?>>
    %copy = memref.alloc(%height, %width) : !M
    memref.copy %x, %copy : memref<?x?xf32, strided<[?, 1], offset: ?>> to !M
    linalg.mul ins(%copy, %y : !M, memref<?x?xf32, strided<[?, 1], offset: ?>>) outs(%y : memref<?x?xf32, strided<[?, 1], offset: ?>>)
  }
  call @show(%b) : (!M) -> ()

  // Memory of the host beside the GPU's, a thread's own memory, and an atomic.
  %counts = memref.alloc() : memref<1x7xf32>
  affine.for %j = 0 to 7 { affine.store %zero, %counts[0, %j] : memref<1x7xf32> }
  // remark: works on copies
  scf.parallel (%i, %j) = (%c0, %c0) to (%rows, %columns) step (%c1, %c1) {
    %weights = memref.get_global @weights : memref<3xf32>
    %own = memref.alloca() : memref<f32>
    %x = memref.load %a[%i, %j] : !M
    %k = arith.remui %j, %c3 : index
    %w = memref.load %weights[%k] : memref<3xf32>
    memref.store %w, %own[] : memref<f32>
    %n = arith.fptosi %x : f32 to i32
    %wide = arith.index_cast %n : i32 to index
    %bin = arith.addi %wide, %c3 : index
    %again = memref.load %own[] : memref<f32>
    %old = memref.atomic_rmw addf %again, %counts[%c0, %bin] : (f32, memref<1x7xf32>) -> f32
  }
  %all = memref.cast %counts : memref<1x7xf32> to !M
  call @show(%all) : (!M) -> ()

  // Rows that are laid end to end.
  %flat = memref.collapse_shape %b [[0, 1]] : !M into memref<?xf32>
  %width = memref.dim %b, %c1 : !M
  // remark: a thread for each iteration
  scf.parallel (%i, %j) = (%c0, %c0) to (%rows, %width) step (%c1, %c1) {
    %start = arith.muli %i, %width : index
    %at = arith.addi %start, %j : index
    %x = memref.load %flat[%at] : memref<?xf32>
    %y = arith.negf %x : f32
    memref.store %y, %flat[%at] : memref<?xf32>
  }

  // And one variable that is cut into both indices.
  // remark: a thread for each iteration
  scf.forall (%n) in (5550) {
    %at:2 = affine.delinearize_index %n into (37, 150) : index, index
    %x = memref.load %b[%at#0, %at#1] : !M
    %y = arith.addf %x, %x : f32
    memref.store %y, %b[%at#0, %at#1] : !M
  }
  call @show(%b) : (!M) -> ()
  return
}
