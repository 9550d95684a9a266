// The results of the host's parallel loops.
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
  %c5 = arith.constant 5 : index
  %rows = arith.constant 45 : index
  %columns = arith.constant 101 : index
  %start = arith.constant 100.0 : f32
  %a = call @matrix(%rows, %columns) : (index, index) -> !M
  // remark: a thread for each iteration
  %sum, %least, %count = scf.parallel (%i, %j) = (%c0, %c0) to (%rows, %columns) step (%c1, %c1)
      init (%start, %start, %c5) -> (f32, f32, index) {
    %x = memref.load %a[%i, %j] : !M
    %square = arith.mulf %x, %x : f32
    scf.reduce(%square, %x, %j : f32, f32, index) {
    ^bb0(%left: f32, %right: f32):
      %r = arith.addf %left, %right : f32
      scf.reduce.return %r : f32
    }, {
    ^bb0(%left: f32, %right: f32):
      %r = arith.minimumf %right, %left : f32
      scf.reduce.return %r : f32
    }, {
    ^bb0(%left: index, %right: index):
      %r = arith.addi %left, %right : index
      scf.reduce.return %r : index
    }
  }
  vector.print %sum : f32
  vector.print %least : f32
  vector.print %count : index

  // This body depends on the order.
  %width = memref.dim %a, %c1 : !M
  // remark: in order
  %digits = scf.parallel (%j, %i) = (%c0, %c0) to (%width, %rows) step (%c5, %c1) init (%c1) -> index {
    %x = memref.load %a[%i, %j] : !M
    %n = arith.fptosi %x : f32 to i32
    %wide = arith.index_cast %n : i32 to index
    scf.reduce(%wide : index) {
    ^bb0(%left: index, %right: index):
      %shifted = arith.muli %left, %c5 : index
      %r = arith.addi %shifted, %right : index
      scf.reduce.return %r : index
    }
  }
  vector.print %digits : index

  // remark: a block for each iteration
  %total, %most = affine.parallel (%i) = (0) to (45) reduce ("addf", "maximumf") -> (f32, f32) {
    %row = affine.parallel (%j) = (0) to (101) reduce ("addf") -> f32 {
      %x = affine.load %a[%i, %j] : !M
      affine.yield %x : f32
    }
    affine.yield %row, %row : f32, f32
  }
  vector.print %total : f32
  vector.print %most : f32

  // remark: a block for each iteration
  %largest = affine.parallel (%i) = (0) to (45) reduce ("maximumf") -> f32 {
    %row = affine.parallel (%j) = (0) to (101) reduce ("addf") -> f32 {
      %x = affine.load %a[%i, %j] : !M
      affine.yield %x : f32
    }
    affine.yield %row : f32
  }
  vector.print %largest : f32

  // The threads of a block would be a row apart here.
  // remark: a thread for each iteration
  %heaviest = affine.parallel (%j) = (0) to (101) reduce ("maximumf") -> f32 {
    %column = affine.parallel (%i) = (0) to (45) reduce ("addf") -> f32 {
      %x = affine.load %a[%i, %j] : !M
      affine.yield %x : f32
    }
    affine.yield %column : f32
  }
  vector.print %heaviest : f32

  // remark: a thread for each iteration
  %none = scf.parallel (%i) = (%rows) to (%c1) step (%c1) init (%c5) -> index {
    %x = memref.load %a[%c0, %c0] : !M
    memref.store %x, %a[%c1, %i] : !M
    scf.reduce(%i : index) {
    ^bb0(%left: index, %right: index):
      %r = arith.muli %left, %right : index
      scf.reduce.return %r : index
    }
  }
  vector.print %none : index
  return
}
