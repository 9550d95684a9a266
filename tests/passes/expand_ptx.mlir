// passes: mosaic-expand-ptx,canonicalize
// Both private ops become assembly whose outputs are tied to its inputs.
!sums = !llvm.struct<(f32, f32, f32, f32)>
gpu.module @m {
  llvm.func @f(%sums: !sums, %b: i64, %word: i32) -> !sums {
    %a = "mosaic.pin"(%word) : (i32) -> i32
    %next = "mosaic.wgmma_rs"(%sums, %b, %a, %a, %a, %a) {
      shape = #nvvm.shape<m = 64, n = 8, k = 16>, typeA = #nvvm.wgmma_type<bf16>, typeB = #nvvm.wgmma_type<bf16>,
      typeD = #nvvm.wgmma_type<f32>, scaleD = #nvvm.wgmma_scale_out<one>, layoutB = #nvvm.mma_layout<row>
    } : (!sums, i64, i32, i32, i32, i32) -> !sums
    llvm.return %next : !sums
  }
}
