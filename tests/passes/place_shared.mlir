// passes: mosaic-align-shared,mosaic-place-shared
// 64 KiB cannot be static, so it goes ahead of the program's own dynamic memory.
gpu.module @m {
  llvm.mlir.global internal @big() {addr_space = 3 : i32} : !llvm.array<128 x array<128 x f32>>
  llvm.mlir.global internal @dynamic() {addr_space = 3 : i32} : !llvm.array<0 x i8>
  llvm.func @k() attributes {gpu.kernel} {
    %big = llvm.mlir.addressof @big : !llvm.ptr<3>
    %dynamic = llvm.mlir.addressof @dynamic : !llvm.ptr<3>
    llvm.store %big, %dynamic : !llvm.ptr<3>, !llvm.ptr<3>
    llvm.return
  }
}
