// passes: mosaic-check-lowered
// What no conversion took is named.
llvm.func @f(%x: f32) {
  %z = complex.create %x, %x : complex<f32>
  llvm.return
}
