// Host functions on tensors.

// The first result has a size that only the call knows.
func.func @join(%x: tensor<?xf32>, %y: tensor<?xf32>) -> (tensor<?xf32>, index, tensor<?xbf16>) {
  %c0 = arith.constant 0 : index
  %both = tensor.concat dim(0) %x, %y : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %count = tensor.dim %both, %c0 : tensor<?xf32>
  %narrow = arith.truncf %y : tensor<?xf32> to tensor<?xbf16>
  return %both, %count, %narrow : tensor<?xf32>, index, tensor<?xbf16>
}

// Squares `x` so many times, and negates that. Each round has a temporary.
func.func @squares(%x: tensor<?xf32>, %rounds: i32) -> tensor<?xf32> {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %last = scf.for %round = %c0 to %rounds step %c1 iter_args(%y = %x) -> tensor<?xf32> : i32 {
    %next = arith.mulf %y, %y : tensor<?xf32>
    scf.yield %next : tensor<?xf32>
  }
  %negated = arith.negf %last : tensor<?xf32>
  return %negated : tensor<?xf32>
}
