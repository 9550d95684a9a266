// A kernel with a check, and a host function that launches it.
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @scale(%a: f32 {mosaic.name = "a"}, %x: memref<?xf32> {mosaic.access = "read"},
                    %y: memref<?xf32> {mosaic.access = "write"}) kernel {
      %c0 = arith.constant 0 : index
      %i = gpu.global_id x
      %len = memref.dim %y, %c0 : memref<?xf32>
      %inside = arith.cmpi ult, %i, %len : index
      cf.assert %inside, "past the end"
      scf.if %inside {
        %value = memref.load %x[%i] : memref<?xf32>
        %scaled = arith.mulf %a, %value : f32
        memref.store %scaled, %y[%i] : memref<?xf32>
      }
      gpu.return
    }
  }

  func.func @scaled(%a: f32, %x: memref<?xf32>, %y: memref<?xf32>) -> index {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %len = memref.dim %y, %c0 : memref<?xf32>
    gpu.launch_func @kernels::@scale blocks in (%c1, %c1, %c1) threads in (%len, %c1, %c1)
        args(%a : f32, %x : memref<?xf32>, %y : memref<?xf32>)
    return %len : index
  }
}
