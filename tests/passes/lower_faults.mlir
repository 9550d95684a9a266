// passes: mosaic-lower-faults,canonicalize,cse
// With no barrier a failed thread returns. With one, it goes on and skips its store.
gpu.module @m {
  llvm.func @alone(%ok: i1, %to: !llvm.ptr) attributes {gpu.kernel} {
    "mosaic.assert"(%ok) {message = "no"} : (i1) -> ()
    llvm.store %ok, %to : i1, !llvm.ptr
    llvm.return
  }
  llvm.func @together(%ok: i1, %to: !llvm.ptr) attributes {gpu.kernel} {
    "mosaic.assert"(%ok) {message = "no"} : (i1) -> ()
    llvm.store %ok, %to : i1, !llvm.ptr
    nvvm.barrier0
    llvm.return
  }
}
