// Entries for `entries.c` and `refusals.c`.

module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @fill(%value: f32, %x: memref<?xf32>) kernel {
      %i = gpu.global_id x
      memref.store %value, %x[%i] : memref<?xf32>
      gpu.return
    }
    gpu.func @insist(%holds: i1) kernel {
      cf.assert %holds, "the kernel insisted"
      gpu.return
    }
  }

  func.func @fill(%value: f32, %x: memref<?xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %len = memref.dim %x, %c0 : memref<?xf32>
    gpu.launch_func @kernels::@fill blocks in (%c1, %c1, %c1) threads in (%len, %c1, %c1)
      args(%value : f32, %x : memref<?xf32>)
    return
  }

  func.func @insist(%holds: i1, %threads: index) {
    %c1 = arith.constant 1 : index
    gpu.launch_func @kernels::@insist blocks in (%c1, %c1, %c1) threads in (%threads, %c1, %c1) args(%holds : i1)
    return
  }

  // More integers and more floats than there are registers for.
  func.func @many(%a: i8, %f0: f32, %b: i16, %f1: f64, %c: i32, %f2: f64, %d: i64, %f3: f64, %e: f16, %f4: f64,
                  %g: i32, %f5: f64, %f6: f64, %f7: f64, %f8: f32, %h: i8, %f9: f64)
      -> (i8, f32, i16, i32, i64, f16, i32, f64, f32, i8, f64) {
    return %a, %f0, %b, %c, %d, %e, %g, %f7, %f8, %h, %f9 : i8, f32, i16, i32, i64, f16, i32, f64, f32, i8, f64
  }

  func.func @copy(%x: memref<?x?xi8, strided<[?, ?]>>) -> memref<?x?xi8, strided<[?, ?]>> {
    return %x : memref<?x?xi8, strided<[?, ?]>>
  }
}
