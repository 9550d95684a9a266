// The program of the manual's samples: two kernels, and a host function that launches both.

module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @count(%x: memref<?xf32>) kernel {
      %c0 = arith.constant 0 : index
      %i = gpu.global_id x
      %length = memref.dim %x, %c0 : memref<?xf32>
      %inside = arith.cmpi ult, %i, %length : index
      scf.if %inside {
        %number = arith.index_castui %i : index to i32
        %value = arith.uitofp %number : i32 to f32
        memref.store %value, %x[%i] : memref<?xf32>
      }
      gpu.return
    }

    gpu.func @scale(%a: f32, %x: memref<?xf32>) kernel {
      %c0 = arith.constant 0 : index
      %i = gpu.global_id x
      %length = memref.dim %x, %c0 : memref<?xf32>
      %inside = arith.cmpi ult, %i, %length : index
      scf.if %inside {
        %old = memref.load %x[%i] : memref<?xf32>
        %new = arith.mulf %a, %old : f32
        memref.store %new, %x[%i] : memref<?xf32>
      }
      gpu.return
    }
  }

  // The last of the first `length` multiples of `a`, counting from zero.
  func.func @last(%a: f32, %length: index) -> f32 {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c256 = arith.constant 256 : index
    %has_last = arith.cmpi sgt, %length, %c0 : index
    cf.assert %has_last, "the length must be positive"
    %blocks = arith.ceildivui %length, %c256 : index
    %x = gpu.alloc(%length) : memref<?xf32>
    gpu.launch_func @kernels::@count blocks in (%blocks, %c1, %c1) threads in (%c256, %c1, %c1) args(%x : memref<?xf32>)
    gpu.launch_func @kernels::@scale blocks in (%blocks, %c1, %c1) threads in (%c256, %c1, %c1)
        args(%a : f32, %x : memref<?xf32>)
    %copy = memref.alloc(%length) : memref<?xf32>
    gpu.memcpy %copy, %x : memref<?xf32>, memref<?xf32>
    %end = arith.subi %length, %c1 : index
    %last = memref.load %copy[%end] : memref<?xf32>
    gpu.dealloc %x : memref<?xf32>
    memref.dealloc %copy : memref<?xf32>
    return %last : f32
  }
}
