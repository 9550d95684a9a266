// passes: mosaic-legalize-llvm
// An fma rounds once.
llvm.func @f(%at: !llvm.ptr, %x: f32) {
  %y = llvm.intr.fmuladd(%x, %x, %x) : (f32, f32, f32) -> f32
  llvm.store %y, %at : f32, !llvm.ptr
  llvm.return
}
