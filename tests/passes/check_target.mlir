// passes: mosaic-check-target
// The default target is sm_90a.
gpu.module @m {
  llvm.func @f() {
    nvvm.tcgen05.relinquish_alloc_permit
    llvm.return
  }
}
