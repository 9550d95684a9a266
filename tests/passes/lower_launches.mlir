// passes: mosaic-prepare-host,convert-scf-to-cf,convert-func-to-llvm,convert-to-llvm,mosaic-lower-launches,reconcile-unrealized-casts,symbol-dce,canonicalize,cse
// A failure in a helper's loop returns through both functions.
func.func private @wait(%rounds: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %round = %c0 to %rounds step %c1 {
    gpu.wait
  }
  return
}
func.func @main(%rounds: index) -> index {
  call @wait(%rounds) : (index) -> ()
  return %rounds : index
}
