// C = A * B in bf16, in the `mosaic` dialect. One warp feeds a ring of three stages with TMA, and two warpgroups
// multiply with wgmma. Each block computes 128x256 elements of C. The sizes are run-time values, and need not be
// multiples of a tile, but N and K are multiples of 8, as TMA demands.
//
//   mosaic-cli compile examples/gemm.mlir
//   mosaic-cli run examples/gemm.mlir

!matrix = memref<?x?xbf16>
!a_stages = !mosaic.shared<tensor<3x128x64xbf16>>
!a_stage = !mosaic.shared<tensor<128x64xbf16>>
!a_half = !mosaic.shared<tensor<64x64xbf16>>
!b_stages = !mosaic.shared<tensor<3x64x256xbf16>>
!b_stage = !mosaic.shared<tensor<64x256xbf16>>
!c_halves = !mosaic.shared<tensor<2x64x256xbf16>>
!c_half = !mosaic.shared<tensor<64x256xbf16>>
!sums = tensor<64x256xf32, #mosaic.warpgroup>
!result = tensor<64x256xbf16, #mosaic.warpgroup>

module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @gemm(%a: !matrix, %b: !matrix, %c: !matrix) kernel attributes {known_block_size = array<i32: 384, 1, 1>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %c4 = arith.constant 4 : index
      %c8 = arith.constant 8 : index
      %c64 = arith.constant 64 : index
      %c128 = arith.constant 128 : index
      %c256 = arith.constant 256 : index
      %as = "mosaic.shared_alloc"() : () -> !a_stages
      %bs = "mosaic.shared_alloc"() : () -> !b_stages
      %cs = "mosaic.shared_alloc"() : () -> !c_halves
      // A stage is full when the producer's warp has arrived and its bytes have landed, and empty when all eight warps
      // of the consumers have arrived.
      %full = "mosaic.barrier_alloc"() {count = 3, arrivals = 1} : () -> !mosaic.barriers
      %empty = "mosaic.barrier_alloc"() {count = 3, arrivals = 8} : () -> !mosaic.barriers

      %block_x = gpu.block_id x
      %block_y = gpu.block_id y
      %row = arith.muli %block_x, %c128 : index
      %column = arith.muli %block_y, %c256 : index
      %depth = memref.dim %a, %c1 : !matrix
      // With no depth, TMA gives a step of zeros. So the compiler need not make a second path for a loop that never runs.
      %needed = arith.ceildivui %depth, %c64 : index
      %steps = arith.maxui %needed, %c1 : index
      %warp = gpu.subgroup_id : index
      %is_consumer = arith.cmpi ult, %warp, %c8 : index

      scf.if %is_consumer {
        "mosaic.set_registers"() {count = 232} : () -> ()
        %half = arith.divui %warp, %c4 : index
        %zero = arith.constant dense<0.0> : !sums
        %running = scf.for %step = %c0 to %steps step %c1 iter_args(%sums = %zero) -> !sums {
          %lap = arith.divui %step, %c3 : index
          %parity = arith.index_cast %lap : index to i1
          "mosaic.region_begin"() {name = "wait for data", warpgroup} : () -> ()
          "mosaic.barrier_wait"(%full, %step, %parity) : (!mosaic.barriers, index, i1) -> ()
          "mosaic.region_end"() {name = "wait for data", warpgroup} : () -> ()
          "mosaic.region_begin"() {name = "multiply", warpgroup} : () -> ()
          %a_stage = "mosaic.shared_stage"(%as, %step) : (!a_stages, index) -> !a_stage
          %a_half = "mosaic.shared_slice"(%a_stage, %half, %c0) : (!a_stage, index, index) -> !a_half
          %b_stage = "mosaic.shared_stage"(%bs, %step) : (!b_stages, index) -> !b_stage
          %next = "mosaic.mma"(%a_half, %b_stage, %sums) : (!a_half, !b_stage, !sums) -> !sums
          // This product keeps running, and the one before it gives its stage back.
          "mosaic.mma_wait"() {pending = 1} : () -> ()
          %has_earlier = arith.cmpi ugt, %step, %c0 : index
          scf.if %has_earlier {
            %earlier = arith.subi %step, %c1 : index
            "mosaic.barrier_arrive"(%empty, %earlier) : (!mosaic.barriers, index) -> ()
          }
          "mosaic.region_end"() {name = "multiply", warpgroup} : () -> ()
          scf.yield %next : !sums
        }
        %sums = "mosaic.mma_wait"(%running) : (!sums) -> !sums
        %result = arith.truncf %sums : !sums to !result
        %down = arith.muli %half, %c64 : index
        %own_row = arith.addi %row, %down : index
        %c_half = "mosaic.shared_stage"(%cs, %half) : (!c_halves, index) -> !c_half
        "mosaic.shared_store"(%result, %c_half) : (!result, !c_half) -> ()
        "mosaic.tma_store"(%c_half, %c, %own_row, %column) {scope = "warpgroup"} : (!c_half, !matrix, index, index) -> ()
      } else {
        "mosaic.set_registers"() {count = 40} : () -> ()
        %is_producer = arith.cmpi eq, %warp, %c8 : index
        scf.if %is_producer {
          scf.for %step = %c0 to %steps step %c1 {
            // On the first lap this waits for parity 1, which passes at once.
            %lap = arith.divui %step, %c3 : index
            %last_lap = arith.subi %lap, %c1 : index
            %parity = arith.index_cast %last_lap : index to i1
            "mosaic.region_begin"() {name = "wait for a free stage"} : () -> ()
            "mosaic.barrier_wait"(%empty, %step, %parity) : (!mosaic.barriers, index, i1) -> ()
            "mosaic.region_end"() {name = "wait for a free stage"} : () -> ()
            %k = arith.muli %step, %c64 : index
            %a_stage = "mosaic.shared_stage"(%as, %step) : (!a_stages, index) -> !a_stage
            %b_stage = "mosaic.shared_stage"(%bs, %step) : (!b_stages, index) -> !b_stage
            "mosaic.tma_load"(%a_stage, %full, %step, %a, %row, %k) {scope = "warp"}
                : (!a_stage, !mosaic.barriers, index, !matrix, index, index) -> ()
            "mosaic.tma_load"(%b_stage, %full, %step, %b, %k, %column) {scope = "warp"}
                : (!b_stage, !mosaic.barriers, index, !matrix, index, index) -> ()
            "mosaic.barrier_arrive"(%full, %step) : (!mosaic.barriers, index) -> ()
          }
        }
      }
      gpu.return
    }
  }

  // Scattered integers from -2 to 2, so that every sum is exact.
  func.func private @scattered(%rows: index, %columns: index) -> !matrix {
    %matrix = memref.alloc(%rows, %columns) : !matrix
    affine.for %i = 0 to %rows {
      affine.for %j = 0 to %columns {
        %n = affine.apply affine_map<(i, j) -> ((i * 131 + j * 71 + (i + j) floordiv 7) mod 257 mod 5 - 2)>(%i, %j)
        %word = arith.index_cast %n : index to i32
        %value = arith.sitofp %word : i32 to bf16
        affine.store %value, %matrix[%i, %j] : !matrix
      }
    }
    return %matrix : !matrix
  }

  // Multiplies 200x392 by 392x264, and prints how many elements differ from the host's answer.
  func.func @main() {
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c384 = arith.constant 384 : index
    %m = arith.constant 200 : index
    %n = arith.constant 264 : index
    %k = arith.constant 392 : index
    %a = call @scattered(%m, %k) : (index, index) -> !matrix
    %b = call @scattered(%k, %n) : (index, index) -> !matrix
    %c = memref.alloc(%m, %n) : !matrix
    %device_a = gpu.alloc (%m, %k) : !matrix
    %device_b = gpu.alloc (%k, %n) : !matrix
    %device_c = gpu.alloc (%m, %n) : !matrix
    gpu.memcpy %device_a, %a : !matrix, !matrix
    gpu.memcpy %device_b, %b : !matrix, !matrix
    gpu.launch_func @kernels::@gemm blocks in (%c2, %c2, %c1) threads in (%c384, %c1, %c1)
        args(%device_a : !matrix, %device_b : !matrix, %device_c : !matrix)
    gpu.memcpy %c, %device_c : !matrix, !matrix

    %none = arith.constant 0 : i32
    %zero = arith.constant 0.0 : f32
    %wrong = affine.for %i = 0 to %m iter_args(%before = %none) -> i32 {
      %after = affine.for %j = 0 to %n iter_args(%count = %before) -> i32 {
        %sum = affine.for %l = 0 to %k iter_args(%partial = %zero) -> f32 {
          %x = affine.load %a[%i, %l] : !matrix
          %y = affine.load %b[%l, %j] : !matrix
          %wide_x = arith.extf %x : bf16 to f32
          %wide_y = arith.extf %y : bf16 to f32
          %product = arith.mulf %wide_x, %wide_y : f32
          %next = arith.addf %partial, %product : f32
          affine.yield %next : f32
        }
        %expected = arith.truncf %sum : f32 to bf16
        %got = affine.load %c[%i, %j] : !matrix
        %differs = arith.cmpf une, %got, %expected : bf16
        %one = arith.extui %differs : i1 to i32
        %more = arith.addi %count, %one : i32
        affine.yield %more : i32
      }
      affine.yield %after : i32
    }
    vector.print str "wrong elements: "
    vector.print %wrong : i32
    %is_right = arith.cmpi eq, %wrong, %none : i32
    cf.assert %is_right, "the kernel's product is wrong"
    return
  }
}
