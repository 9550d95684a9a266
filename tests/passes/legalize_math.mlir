// passes: mosaic-legalize-math
gpu.module @m {
  llvm.func @__nv_sqrtf(f32) -> f32
  llvm.func @f(%x: f32, %h: f16) -> f16 {
    %root = llvm.call @__nv_sqrtf(%x) : (f32) -> f32
    %rest = llvm.frem %h, %h : f16
    llvm.return %rest : f16
  }
}
