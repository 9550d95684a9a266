// Two GPU modules whose kernels have one name, and host functions to call.

!columns = memref<?x?xi32, strided<[1, ?]>>

module attributes {gpu.container_module} {
  gpu.module @scale {
    gpu.func @apply(%a: f32, %x: memref<?xf32>, %y: memref<?xf32>) kernel {
      %i = gpu.global_id x
      %value = memref.load %x[%i] : memref<?xf32>
      %scaled = arith.mulf %a, %value : f32
      memref.store %scaled, %y[%i] : memref<?xf32>
      gpu.return
    }
  }
  gpu.module @idle {
    gpu.func @apply() kernel { gpu.return }
  }

  func.func @main() {
    %answer = arith.constant 42 : i32
    vector.print %answer : i32
    return
  }

  func.func @scaled(%a: f32, %x: memref<?xf32>, %y: memref<?xf32>) -> index {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %len = memref.dim %x, %c0 : memref<?xf32>
    gpu.launch_func @scale::@apply blocks in (%c1, %c1, %c1) threads in (%len, %c1, %c1)
      args(%a : f32, %x : memref<?xf32>, %y : memref<?xf32>)
    return %len : index
  }

  func.func @scalars(%a: i1, %b: i8, %c: index, %d: f16, %e: f64) -> (i1, i8, index, f16, f64) {
    return %a, %b, %c, %d, %e : i1, i8, index, f16, f64
  }

  func.func @matrix(%x: memref<2x3xi32>) -> memref<2x3xi32> {
    return %x : memref<2x3xi32>
  }

  func.func @by_columns(%x: !columns) -> !columns {
    return %x : !columns
  }

  func.func @brain(%x: memref<?xbf16>) -> memref<?xbf16> {
    return %x : memref<?xbf16>
  }
}
