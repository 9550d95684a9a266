// A 128x64x64 GEMM whose two accumulator fragments are stored by a block's second warpgroup, into shared memory. TMA
// then stores that to global memory. A is one matrix loaded twice, the second time with its lower half out of range.

!out_tile = memref<128x64xf32, 3>
!out_map = !nvgpu.tensormap.descriptor<tensor = !out_tile, swizzle = none, l2promo = none, oob = zero, interleave = none>
!tall = memref<128x64xf16, 3>
!matrix = memref<64x64xf16>
!tile = memref<64x64xf16, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
!mbarrier = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!operand = !nvgpu.warpgroup.descriptor<tensor = !tile>
!accumulator = !nvgpu.warpgroup.accumulator<fragmented = vector<128x64xf32>>

module attributes {gpu.container_module} {
  // The swizzle pattern repeats every 1024 bytes, so the tiles are aligned to that.
  memref.global "private" @a_tile : !tall = uninitialized {alignment = 1024}
  memref.global "private" @b_tile : !tile = uninitialized {alignment = 1024}

  memref.global "private" @c_tile : !out_tile = uninitialized

  // Fills %data with scattered integers from -6 to 6.
  func.func @fill(%data: memref<64x64xf16>, %seed: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c13 = arith.constant 13 : index
    %c64 = arith.constant 64 : index
    %c8191 = arith.constant 8191 : index
    %half = arith.constant 6 : i32
    scf.for %i = %c0 to %c64 step %c1 {
      scf.for %j = %c0 to %c64 step %c1 {
        %row = arith.muli %i, %c64 : index
        %at = arith.addi %row, %j : index
        %k = arith.addi %at, %seed : index
        %square = arith.muli %k, %k : index
        %mixed = arith.remui %square, %c8191 : index
        %small = arith.remui %mixed, %c13 : index
        %word = arith.index_cast %small : index to i32
        %centred = arith.subi %word, %half : i32
        %value = arith.sitofp %centred : i32 to f16
        memref.store %value, %data[%i, %j] : memref<64x64xf16>
      }
    }
    return
  }

  // Prints the sum of (position + 1) * element, in row-major order.
  func.func @print_checksum(%data: memref<128x64xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8192 = arith.constant 8192 : index
    %zero = arith.constant 0 : i64
    %flat = memref.collapse_shape %data [[0, 1]] : memref<128x64xf32> into memref<8192xf32>
    %sum = scf.for %i = %c0 to %c8192 step %c1 iter_args(%acc = %zero) -> i64 {
      %element = memref.load %flat[%i] : memref<8192xf32>
      %value = arith.fptosi %element : f32 to i64
      %position = arith.addi %i, %c1 : index
      %weight = arith.index_cast %position : index to i64
      %term = arith.muli %value, %weight : i64
      %next = arith.addi %acc, %term : i64
      scf.yield %next : i64
    }
    vector.print %sum : i64
    return
  }

  func.func @main() {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c64 = arith.constant 64 : index
    %c128 = arith.constant 128 : index
    %c256 = arith.constant 256 : index
    %c5000 = arith.constant 5000 : index
    %a = memref.alloc() : !matrix
    %b = memref.alloc() : !matrix
    %c = memref.alloc() : memref<128x64xf32>
    %d_c = gpu.alloc () : memref<128x64xf32>
    %c_any = memref.cast %d_c : memref<128x64xf32> to memref<*xf32>
    %c_map = nvgpu.tma.create.descriptor %c_any box[%c128, %c64] : memref<*xf32> -> !out_map
    call @fill(%a, %c128) : (!matrix, index) -> ()
    call @fill(%b, %c5000) : (!matrix, index) -> ()

    %t0 = gpu.wait async
    %d_a, %t1 = gpu.alloc async [%t0] () : !matrix
    %d_b, %t2 = gpu.alloc async [%t1] () : !matrix
    %t3 = gpu.memcpy async [%t2] %d_a, %a : !matrix, !matrix
    %t4 = gpu.memcpy async [%t3] %d_b, %b : !matrix, !matrix
    gpu.wait [%t4]
    %a_any = memref.cast %d_a : !matrix to memref<*xf16>
    %b_any = memref.cast %d_b : !matrix to memref<*xf16>
    %a_map = nvgpu.tma.create.descriptor %a_any box[%c64, %c64] : memref<*xf16> -> !map
    %b_map = nvgpu.tma.create.descriptor %b_any box[%c64, %c64] : memref<*xf16> -> !map

    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c256, %sy = %c1, %sz = %c1) {
      %bytes = arith.constant 24576 : index
      %ticks = arith.constant 1000000 : index
      %even = arith.constant false
      %a_tile = memref.get_global @a_tile : !tall
      %b_tile = memref.get_global @b_tile : !tile
      %loaded = nvgpu.mbarrier.create -> !mbarrier
      %leader = arith.cmpi eq, %tx, %c0 : index
      scf.if %leader {
        nvgpu.mbarrier.init %loaded[%c0], %c1 : !mbarrier
        nvvm.fence.mbarrier.init
      }
      gpu.barrier
      scf.if %leader {
        nvgpu.mbarrier.arrive.expect_tx %loaded[%c0], %bytes : !mbarrier
        %c32 = arith.constant 32 : index
        %upper = memref.subview %a_tile[0, 0][64, 64][1, 1] : !tall to memref<64x64xf16, strided<[64, 1]>, 3>
        %lower = memref.subview %a_tile[64, 0][64, 64][1, 1] : !tall to memref<64x64xf16, strided<[64, 1], offset: 4096>, 3>
        nvgpu.tma.async.load %a_map[%c0, %c0], %loaded[%c0] to %upper : !map, !mbarrier -> memref<64x64xf16, strided<[64, 1]>, 3>
        nvgpu.tma.async.load %a_map[%c0, %c32], %loaded[%c0] to %lower
            : !map, !mbarrier -> memref<64x64xf16, strided<[64, 1], offset: 4096>, 3>
        nvgpu.tma.async.load %b_map[%c0, %c0], %loaded[%c0] to %b_tile : !map, !mbarrier -> !tile
      }
      nvgpu.mbarrier.try_wait.parity %loaded[%c0], %even, %ticks : !mbarrier

      %c_tile = memref.get_global @c_tile : !out_tile
      %second = arith.cmpi uge, %tx, %c128 : index
      scf.if %second {
        %lhs = nvgpu.warpgroup.generate.descriptor %a_tile, %a_map : !tall, !map -> !nvgpu.warpgroup.descriptor<tensor = !tall>
        %rhs = nvgpu.warpgroup.generate.descriptor %b_tile, %b_map : !tile, !map -> !operand
        %zero = nvgpu.warpgroup.mma.init.accumulator -> !accumulator
        %product = nvgpu.warpgroup.mma %lhs, %rhs, %zero {transposeB, waitGroup = 0}
            : !nvgpu.warpgroup.descriptor<tensor = !tall>, !operand, !accumulator -> !accumulator
        nvgpu.warpgroup.mma.store %product, %c_tile : !accumulator to !out_tile
        nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>, space = #nvvm.shared_space<cta>}
      }
      gpu.barrier
      scf.if %leader {
        nvgpu.tma.async.store %c_tile to %c_map[%c0, %c0] : !out_tile -> !out_map
        nvvm.cp.async.bulk.commit.group
        nvvm.cp.async.bulk.wait_group 0
      }
      gpu.terminator
    }

    gpu.memcpy %c, %d_c : memref<128x64xf32>, memref<128x64xf32>
    call @print_checksum(%c) : (memref<128x64xf32>) -> ()
    %sample = memref.load %c[%c0, %c1] : memref<128x64xf32>
    %sample_int = arith.fptosi %sample : f32 to i32
    vector.print %sample_int : i32
    return
  }
}
