// Work on tensors that is no formula for each element.
!T = tensor<?x?xf32>
func.func private @matrix(%rows: index, %columns: index) -> !T {
  %m = tensor.generate %rows, %columns {
  ^bb0(%i: index, %j: index):
    %n = affine.apply affine_map<(i, j) -> ((i * 5 + j * 3) mod 7 - 3)>(%i, %j)
    %w = arith.index_cast %n : index to i32
    %x = arith.sitofp %w : i32 to f32
    tensor.yield %x : f32
  } : !T
  return %m : !T
}
// Prints a number that depends on each element and its place.
func.func private @show(%m: !T) {
  %zero = arith.constant dense<0> : tensor<i32>
  %hash = linalg.reduce ins(%m : !T) outs(%zero : tensor<i32>) dimensions = [0, 1] (%x: f32, %h: i32) {
    %factor = arith.constant 31 : i32
    %whole = math.roundeven %x : f32
    %w = arith.fptosi %whole : f32 to i32
    %scaled = arith.muli %h, %factor : i32
    %next = arith.addi %scaled, %w : i32
    linalg.yield %next : i32
  }
  %h = tensor.extract %hash[] : tensor<i32>
  vector.print %h : i32
  return
}
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %rows = arith.constant 5 : index
  %columns = arith.constant 6 : index
  %pad = arith.constant -9.0 : f32
  %t = call @matrix(%rows, %columns) : (index, index) -> !T

  // remark: is the kernel
  %both:2 = scf.forall (%i) in (%rows) shared_outs(%first = %t, %second = %t) -> (!T, !T) {
    %row = tensor.extract_slice %first[%i, 0] [1, 4] [1, 1] : !T to tensor<4xf32>
    %weights = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
    %scaled = arith.mulf %row, %weights : tensor<4xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %scaled into %first[%i, 0] [1, 4] [1, 1] : tensor<4xf32> into !T
      tensor.parallel_insert_slice %row into %second[%i, 2] [1, 4] [1, 1] : tensor<4xf32> into !T
    }
  }
  call @show(%both#0) : (!T) -> ()
  call @show(%both#1) : (!T) -> ()

  // remark: runs in order, with launches in each iteration
  %printed = scf.forall (%i, %j) in (2, 2) shared_outs(%own = %t) -> !T {
    vector.print %j : index
    %one = tensor.extract_slice %t[%j, %i] [1, 1] [1, 1] : !T to tensor<f32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %one into %own[%i, %j] [1, 1] [1, 1] : tensor<f32> into !T
    }
  }
  call @show(%printed) : (!T) -> ()

  // Each row needs the one before it.
  // remark: is the kernel
  %sums = scf.for %i = %c1 to %rows step %c1 iter_args(%own = %t) -> !T {
    %above = arith.subi %i, %c1 : index
    %x = vector.transfer_read %own[%above, %c0], %pad : !T, vector<8xf32>
    %y = vector.transfer_read %own[%i, %c0], %pad : !T, vector<8xf32>
    %sum = arith.addf %x, %y : vector<8xf32>
    %next = vector.transfer_write %sum, %own[%i, %c0] : vector<8xf32>, !T
    scf.yield %next : !T
  }
  call @show(%sums) : (!T) -> ()

  // remark: the host waits
  %corner = vector.transfer_read %sums[%c2, %c2], %pad : !T, vector<2x5xf32>
  vector.print %corner : vector<2x5xf32>
  // remark: is the kernel
  %moved = vector.transfer_write %corner, %t[%c0, %c0] : vector<2x5xf32>, !T
  call @show(%moved) : (!T) -> ()
  call @show(%t) : (!T) -> ()

  %sizes = tensor.from_elements %columns, %c2 : tensor<2xindex>
  %less = arith.constant dense<[3, -8]> : tensor<2xindex>
  %shape = arith.subi %sizes, %less : tensor<2xindex>
  %reshaped = tensor.reshape %t(%shape) : (!T, tensor<2xindex>) -> !T
  %fixed = arith.constant dense<[15, 2]> : tensor<2xi32>
  %again = tensor.reshape %reshaped(%fixed) : (!T, tensor<2xi32>) -> !T
  call @show(%again) : (!T) -> ()
  return
}
