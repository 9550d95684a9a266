// What the runtime's tests launch and call.

!any = memref<?x?xi32, strided<[?, ?], offset: ?>>
!tile = memref<8x8xi32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>
!mbarrier = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!dynamic = memref<?xi8, #gpu.address_space<workgroup>>

module attributes {gpu.container_module} {
  gpu.module @kernels {
    memref.global "private" @tile : !tile = uninitialized {alignment = 128}

    // One thread for each element.
    gpu.func @add(%data: memref<?xi32>, %amount: i32) kernel {
      %i = gpu.global_id x
      %old = memref.load %data[%i] : memref<?xi32>
      %new = arith.addi %old, %amount : i32
      memref.store %new, %data[%i] : memref<?xi32>
      gpu.return
    }

    // Like `add`, for a programmatic launch.
    gpu.func @add_after(%data: memref<?xi32>, %amount: i32) kernel {
      nvvm.griddepcontrol launch_dependents
      nvvm.griddepcontrol wait
      %i = gpu.global_id x
      %old = memref.load %data[%i] : memref<?xi32>
      %new = arith.addi %old, %amount : i32
      memref.store %new, %data[%i] : memref<?xi32>
      gpu.return
    }

    // One block for each row, and one thread for each column.
    gpu.func @copy(%from: !any {mosaic.access = "read"}, %to: !any {mosaic.access = "write", mosaic.name = "to"}) kernel {
      %row = gpu.block_id x
      %column = gpu.thread_id x
      %value = memref.load %from[%row, %column] : !any
      memref.store %value, %to[%row, %column] : !any
      gpu.return
    }

    gpu.func @fussy(%data: memref<4x?xi32, strided<[?, 1]>> {mosaic.align = 16}) kernel
        attributes {known_block_size = array<i32: 32, 1, 1>} {
      gpu.return
    }

    // Passes a value through the word of dynamic shared memory at the byte `at`.
    gpu.func @through_shared(%data: memref<?xi32>, %at: index) kernel {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %bytes = gpu.dynamic_shared_memory : !dynamic
      %word = memref.view %bytes[%at][] : !dynamic to memref<1xi32, #gpu.address_space<workgroup>>
      %value = memref.load %data[%c0] : memref<?xi32>
      memref.store %value, %word[%c0] : memref<1xi32, #gpu.address_space<workgroup>>
      gpu.barrier
      %back = memref.load %word[%c0] : memref<1xi32, #gpu.address_space<workgroup>>
      memref.store %back, %data[%c1] : memref<?xi32>
      gpu.return
    }

    // A block of 8 by 8 threads fetches the box at (`row`, `column`).
    gpu.func @fetch_box(%map: !map, %row: index, %column: index, %to: memref<8x8xi32>) kernel {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %bytes = arith.constant 256 : index
      %ticks = arith.constant 100000 : index
      %phase = arith.constant false
      %x = gpu.thread_id x
      %y = gpu.thread_id y
      %either = arith.ori %x, %y : index
      %first = arith.cmpi eq, %either, %c0 : index
      %tile = memref.get_global @tile : !tile
      %barrier = nvgpu.mbarrier.create -> !mbarrier
      scf.if %first {
        nvgpu.mbarrier.init %barrier[%c0], %c1 : !mbarrier
        nvvm.fence.mbarrier.init
      }
      gpu.barrier
      scf.if %first {
        nvgpu.mbarrier.arrive.expect_tx %barrier[%c0], %bytes : !mbarrier
        nvgpu.tma.async.load %map[%column, %row], %barrier[%c0] to %tile : !map, !mbarrier -> !tile
      }
      nvgpu.mbarrier.try_wait.parity %barrier[%c0], %phase, %ticks : !mbarrier
      %value = memref.load %tile[%y, %x] : !tile
      memref.store %value, %to[%y, %x] : memref<8x8xi32>
      gpu.return
    }
  }

  func.func @add_twice(%data: memref<?xi32>, %amount: i32) -> index {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %len = memref.dim %data, %c0 : memref<?xi32>
    scf.for %i = %c0 to %c2 step %c1 {
      gpu.launch_func @kernels::@add blocks in (%c1, %c1, %c1) threads in (%len, %c1, %c1)
        args(%data : memref<?xi32>, %amount : i32)
    }
    return %len : index
  }

  func.func @reverse(%a: i1, %b: i8, %c: f16, %d: bf16, %e: f32, %f: f64, %g: i64) -> (i64, f64, f32, bf16, f16, i8, i1) {
    return %g, %f, %e, %d, %c, %b, %a : i64, f64, f32, bf16, f16, i8, i1
  }

  func.func @transposed(%data: memref<2x3xi32>) -> memref<3x2xi32, strided<[1, 3]>> {
    %view = memref.transpose %data (i, j) -> (j, i) : memref<2x3xi32> to memref<3x2xi32, strided<[1, 3]>>
    return %view : memref<3x2xi32, strided<[1, 3]>>
  }

  // Reads its argument on the host.
  func.func @quotient(%data: memref<2xi32>) -> i32 {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %a = memref.load %data[%c0] : memref<2xi32>
    %b = memref.load %data[%c1] : memref<2xi32>
    %quotient = arith.divsi %a, %b : i32
    return %quotient : i32
  }
}
