// One warp copies a 16x32 matrix to shared memory with async copies, and multiplies it by its own transpose with
// `gpu.subgroup_mma_*` ops in a loop that carries the accumulator. Element (i, k) is (i + 2k) mod 5.

!tile = memref<16x32xf16, #gpu.address_space<workgroup>>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  %c32 = arith.constant 32 : index
  %a = memref.alloc() : memref<16x32xf16>
  %c = memref.alloc() : memref<16x16xf32>
  affine.for %i = 0 to 16 {
    affine.for %k = 0 to 32 {
      %n = affine.apply affine_map<(i, k) -> ((i + 2 * k) mod 5)>(%i, %k)
      %word = arith.index_cast %n : index to i32
      %value = arith.sitofp %word : i32 to f16
      affine.store %value, %a[%i, %k] : memref<16x32xf16>
    }
  }
  %a_any = memref.cast %a : memref<16x32xf16> to memref<*xf16>
  %c_any = memref.cast %c : memref<16x16xf32> to memref<*xf32>
  gpu.host_register %a_any : memref<*xf16>
  gpu.host_register %c_any : memref<*xf32>
  gpu.host_register %c_any : memref<*xf32>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c32, %sy = %c1, %sz = %c1) workgroup(%tile : !tile) {
    %row = arith.remui %tx, %c16 : index
    %left = affine.apply affine_map<(t) -> (t floordiv 16 * 8)>(%tx)
    %right = arith.addi %left, %c16 : index
    %first = nvgpu.device_async_copy %a[%row, %left], %tile[%row, %left], 8 : memref<16x32xf16> to !tile
    %second = nvgpu.device_async_copy %a[%row, %right], %tile[%row, %right], 8 {bypassL1} : memref<16x32xf16> to !tile
    %group = nvgpu.device_async_create_group %first, %second
    nvgpu.device_async_wait %group
    gpu.barrier
    %half = arith.constant 0.5 : f32
    %start = gpu.subgroup_mma_constant_matrix %half : !gpu.mma_matrix<16x16xf32, "COp">
    %product = scf.for %k = %c0 to %c32 step %c16 iter_args(%acc = %start) -> !gpu.mma_matrix<16x16xf32, "COp"> {
      %lhs = gpu.subgroup_mma_load_matrix %tile[%c0, %k] {leadDimension = 32 : index} : !tile -> !gpu.mma_matrix<16x16xf16, "AOp">
      %rhs = gpu.subgroup_mma_load_matrix %tile[%c0, %k] {leadDimension = 32 : index, transpose}
          : !tile -> !gpu.mma_matrix<16x16xf16, "BOp">
      %next = gpu.subgroup_mma_compute %lhs, %rhs, %acc {b_transpose}
          : !gpu.mma_matrix<16x16xf16, "AOp">, !gpu.mma_matrix<16x16xf16, "BOp"> -> !gpu.mma_matrix<16x16xf32, "COp">
      scf.yield %next : !gpu.mma_matrix<16x16xf32, "COp">
    }
    %double = gpu.subgroup_mma_elementwise addf %product, %product
        : (!gpu.mma_matrix<16x16xf32, "COp">, !gpu.mma_matrix<16x16xf32, "COp">) -> !gpu.mma_matrix<16x16xf32, "COp">
    gpu.subgroup_mma_store_matrix %double, %c[%c0, %c0] {leadDimension = 16 : index}
        : !gpu.mma_matrix<16x16xf32, "COp">, memref<16x16xf32>
    gpu.terminator
  }
  %c13 = arith.constant 13 : index
  %line = vector.load %c[%c13, %c0] : memref<16x16xf32>, vector<16xf32>
  vector.print %line : vector<16xf32>
  return
}
