// What the Python tests launch.

!any = memref<?x?xf32, strided<[?, ?], offset: ?>>

module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @saxpy(%a: f32 {mosaic.name = "a"}, %x: memref<?xf32> {mosaic.name = "x", mosaic.access = "read"},
                    %y: memref<?xf32> {mosaic.name = "y", mosaic.access = "write"}) kernel {
      %c0 = arith.constant 0 : index
      %i = gpu.global_id x
      %n = memref.dim %y, %c0 : memref<?xf32>
      %inside = arith.cmpi ult, %i, %n : index
      scf.if %inside {
        %m = memref.dim %x, %c0 : memref<?xf32>
        %has_x = arith.cmpi ult, %i, %m : index
        cf.assert %has_x, "x is shorter than y"
        scf.if %has_x {
          %xi = memref.load %x[%i] : memref<?xf32>
          %yi = memref.load %y[%i] : memref<?xf32>
          %sum = math.fma %a, %xi, %yi : f32
          memref.store %sum, %y[%i] : memref<?xf32>
        }
      }
      gpu.return
    }

    // One block for each row of `from`, and one thread for each column.
    gpu.func @transpose(%from: !any {mosaic.name = "from", mosaic.access = "read"}, %to: !any {mosaic.name = "to"}) kernel {
      %row = gpu.block_id x
      %column = gpu.thread_id x
      %value = memref.load %from[%row, %column] : !any
      memref.store %value, %to[%column, %row] : !any
      gpu.return
    }

    gpu.func @scalars(%flag: i1, %byte: i8, %long: i64, %half: bf16, %integers: memref<3xi32>, %halves: memref<1xbf16>) kernel {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %c32 = arith.constant 32 : i64
      %first = arith.extui %flag : i1 to i32
      %second = arith.extsi %byte : i8 to i32
      %high = arith.shrsi %long, %c32 : i64
      %third = arith.trunci %high : i64 to i32
      memref.store %first, %integers[%c0] : memref<3xi32>
      memref.store %second, %integers[%c1] : memref<3xi32>
      memref.store %third, %integers[%c2] : memref<3xi32>
      memref.store %half, %halves[%c0] : memref<1xbf16>
      gpu.return
    }
  }

  // Adds 2 * x to y, and gives the length and a copy of y.
  func.func @add_twice(%x: memref<?xf32>, %y: memref<?xf32>) -> (index, memref<?xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %two = arith.constant 2.0 : f32
    %n = memref.dim %y, %c0 : memref<?xf32>
    gpu.launch_func @kernels::@saxpy blocks in (%n, %c1, %c1) threads in (%c1, %c1, %c1)
        args(%two : f32, %x : memref<?xf32>, %y : memref<?xf32>)
    return %n, %y : index, memref<?xf32>
  }
}
