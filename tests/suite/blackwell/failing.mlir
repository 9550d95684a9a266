// The check fails in one thread, in the second round. The last warp gives the others a turn for each round, so a warp that
// leaves keeps it waiting. Loads steer the loops, so a thread that is muted would go its own way.
!Operand = !mosaic.shared<tensor<128x16xf16>>
!Sums = tensor<128x128xf32, #mosaic.warpgroup>
gpu.module @failing {
  gpu.func @failing(%counts: memref<2xindex>, %culprit: index) kernel attributes {known_block_size = array<i32: 160, 1, 1>} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4 = arith.constant 4 : index
    %operand = "mosaic.shared_alloc"() : () -> !Operand
    %full = "mosaic.barrier_alloc"() {count = 1, arrivals = 1} : () -> !mosaic.barriers
    %free = "mosaic.barrier_alloc"() {count = 1, arrivals = 4} : () -> !mosaic.barriers
    %rounds = memref.load %counts[%c0] : memref<2xindex>
    %warp = gpu.subgroup_id : index
    %is_last = arith.cmpi eq, %warp, %c4 : index
    scf.if %is_last {
      scf.for %round = %c0 to %rounds step %c1 {
        %parity = arith.index_cast %round : index to i1
        "mosaic.barrier_arrive"(%full, %c0) : (!mosaic.barriers, index) -> ()
        "mosaic.barrier_wait"(%free, %c0, %parity) : (!mosaic.barriers, index, i1) -> ()
      }
    } else {
      %ones = arith.constant dense<1.0> : tensor<128x16xf16, #mosaic.warpgroup>
      "mosaic.shared_store"(%ones, %operand) : (tensor<128x16xf16, #mosaic.warpgroup>, !Operand) -> ()
      "mosaic.sync"() {scope = "warpgroup"} : () -> ()
      %zeros = arith.constant dense<0.0> : !Sums
      scf.for %round = %c0 to %rounds step %c1 {
        %parity = arith.index_cast %round : index to i1
        "mosaic.barrier_wait"(%full, %c0, %parity) : (!mosaic.barriers, index, i1) -> ()
        %thread = gpu.thread_id x
        %is_other = arith.cmpi ne, %thread, %culprit : index
        %is_not_now = arith.cmpi ne, %round, %c1 : index
        %holds = arith.ori %is_other, %is_not_now : i1
        cf.assert %holds, "as planned"
        %steps = memref.load %counts[%c1] : memref<2xindex>
        scf.for %step = %c0 to %steps step %c1 {
          %running = "mosaic.mma"(%operand, %operand, %zeros) {transpose_b} : (!Operand, !Operand, !Sums) -> !Sums
        }
        "mosaic.barrier_arrive"(%free, %c0) : (!mosaic.barriers, index) -> ()
      }
    }
    gpu.return
  }
}
