// passes: mosaic-lower-regions,canonicalize,cse
// The kernel gains four parameters, and hands its state to the helper. Only the store of a mark is conditional.
gpu.module @m {
  llvm.func @helper() {
    "mosaic.region_begin"() {name = "step", warpgroup} : () -> ()
    "mosaic.region_end"() {name = "step", warpgroup} : () -> ()
    llvm.return
  }
  llvm.func @timed() attributes {gpu.kernel} {
    llvm.call @helper() : () -> ()
    llvm.return
  }
  llvm.func @untouched() attributes {gpu.kernel} {
    llvm.return
  }
}
