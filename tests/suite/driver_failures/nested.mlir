// Every kind of runtime call, from loops, branches and helper functions. It leaves some memory for the runtime to free.

module attributes {gpu.container_module} {
  gpu.module @first {
    gpu.func @touch(%data: memref<?xf32>) kernel { gpu.return }
  }
  gpu.module @second {
    gpu.func @touch(%data: memref<?xf32>) kernel { gpu.return }
  }

  func.func private @launch(%data: memref<?xf32>, %round: index) -> index {
    %c1 = arith.constant 1 : index
    %odd = arith.index_cast %round : index to i1
    scf.if %odd {
      gpu.launch_func @first::@touch blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1) args(%data : memref<?xf32>)
    } else {
      gpu.launch_func @second::@touch blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1) args(%data : memref<?xf32>)
    }
    %next = arith.addi %round, %c1 : index
    return %next : index
  }

  // Launches `count` times, by recursion.
  func.func private @repeat(%data: memref<?xf32>, %count: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %more = arith.cmpi ne, %count, %c0 : index
    scf.if %more {
      %rest = arith.subi %count, %c1 : index
      %ignored = func.call @launch(%data, %count) : (memref<?xf32>, index) -> index
      func.call @repeat(%data, %rest) : (memref<?xf32>, index) -> ()
    }
    return
  }

  func.func private @round_trip(%host: memref<?xf32>, %size: index) {
    %c2 = arith.constant 2 : index
    %one = arith.constant 1.0 : f32
    %t0 = gpu.wait async
    %device, %t1 = gpu.alloc async [%t0] (%size) : memref<?xf32>
    %t2 = gpu.memset async [%t1] %device, %one : memref<?xf32>, f32
    %t3 = gpu.memcpy async [%t2] %host, %device : memref<?xf32>, memref<?xf32>
    gpu.wait [%t3]
    func.call @repeat(%device, %c2) : (memref<?xf32>, index) -> ()
    gpu.dealloc %device : memref<?xf32>
    return
  }

  func.func @main() -> memref<?xf32> {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c8 = arith.constant 8 : index
    %host = memref.alloc(%c8) : memref<?xf32>
    %any = memref.cast %host : memref<?xf32> to memref<*xf32>
    gpu.host_register %any : memref<*xf32>
    %managed = gpu.alloc host_shared (%c8) : memref<?xf32>
    scf.for %i = %c0 to %c2 step %c1 {
      func.call @round_trip(%host, %c8) : (memref<?xf32>, index) -> ()
      %rounds = scf.while (%round = %c0) : (index) -> index {
        %more = arith.cmpi ult, %round, %c2 : index
        scf.condition(%more) %round : index
      } do {
      ^body(%round: index):
        %next = func.call @launch(%managed, %round) : (memref<?xf32>, index) -> index
        scf.yield %next : index
      }
      vector.print %rounds : index
    }
    %t0 = gpu.wait async
    %t1 = gpu.launch_func async [%t0] @first::@touch blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1) args(%host : memref<?xf32>)
    vector.print %c8 : index
    return %host : memref<?xf32>
  }

  func.func private @load(%view: memref<?xf32, strided<[1], offset: ?>>) -> f32 {
    %c0 = arith.constant 0 : index
    %value = memref.load %view[%c0] : memref<?xf32, strided<[1], offset: ?>>
    return %value : f32
  }

  func.func @peek(%launched: memref<?xf32>, %loaded: memref<?xf32> {mosaic.name = "loaded"}) -> f32 {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %len = memref.dim %launched, %c0 : memref<?xf32>
    gpu.launch_func @first::@touch blocks in (%c1, %c1, %c1) threads in (%len, %c1, %c1) args(%launched : memref<?xf32>)
    %view = memref.subview %loaded[%c1] [%c1] [1] : memref<?xf32> to memref<?xf32, strided<[1], offset: ?>>
    %value = func.call @load(%view) : (memref<?xf32, strided<[1], offset: ?>>) -> f32
    return %value : f32
  }
}
