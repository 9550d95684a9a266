// Two modules whose symbols have the same names, launched from a helper in a loop that carries a token. Then a
// three-dimensional grid over a strided view, and the forms of `vector.print`.

module attributes {gpu.container_module} {
  gpu.module @first {
    memref.global "private" constant @step : memref<i64> = dense<3>
    gpu.func @"apply.it"(%data: memref<?xi64>, %twice: i1) kernel {
      %i = gpu.global_id x
      %cell = memref.get_global @step : memref<i64>
      %step = memref.load %cell[] : memref<i64>
      %old = memref.load %data[%i] : memref<?xi64>
      %once = arith.addi %old, %step : i64
      %again = arith.addi %once, %step : i64
      %new = arith.select %twice, %again, %once : i64
      memref.store %new, %data[%i] : memref<?xi64>
      gpu.return
    }
  }

  gpu.module @second [#nvvm.target<chip = "sm_70">] {
    memref.global "private" constant @step : memref<i64> = dense<2>
    gpu.func @"apply.it"(%data: memref<?xi64>, %twice: i1) kernel {
      %i = gpu.global_id x
      %cell = memref.get_global @step : memref<i64>
      %step = memref.load %cell[] : memref<i64>
      %old = memref.load %data[%i] : memref<?xi64>
      %new = arith.muli %old, %step : i64
      memref.store %new, %data[%i] : memref<?xi64>
      gpu.return
    }
  }

  func.func private @round(%after: !gpu.async.token, %data: memref<?xi64>, %twice: i1) -> !gpu.async.token {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %n = memref.dim %data, %c0 : memref<?xi64>
    %t0 = gpu.launch_func async [%after] @first::@"apply.it" blocks in (%c1, %c1, %c1) threads in (%n, %c1, %c1)
        args(%data : memref<?xi64>, %twice : i1)
    %t1 = gpu.launch_func async [%t0] @second::@"apply.it" blocks in (%n, %c1, %c1) threads in (%c1, %c1, %c1)
        args(%data : memref<?xi64>, %twice : i1)
    return %t1 : !gpu.async.token
  }

  func.func @main() {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c3 = arith.constant 3 : index
    %start = arith.constant 4294967297 : i64
    %t0 = gpu.wait async
    %data, %t1 = gpu.alloc async [%t0] (%c3) : memref<?xi64>
    %t2 = gpu.memset async [%t1] %data, %start : memref<?xi64>, i64
    %t3 = scf.for %i = %c0 to %c2 step %c1 iter_args(%token = %t2) -> !gpu.async.token {
      %twice = arith.cmpi eq, %i, %c1 : index
      %next = func.call @round(%token, %data, %twice) : (!gpu.async.token, memref<?xi64>, i1) -> !gpu.async.token
      scf.yield %next : !gpu.async.token
    }
    %host = memref.alloca() : memref<3xi64>
    %sized = memref.cast %host : memref<3xi64> to memref<?xi64>
    %t4 = gpu.memcpy async [%t3] %sized, %data : memref<?xi64>, memref<?xi64>
    gpu.wait [%t4]
    %all = vector.load %host[%c0] : memref<3xi64>, vector<3xi64>
    vector.print %all : vector<3xi64>

    %quarter = arith.constant 0.25 : bf16
    %cube = gpu.alloc () : memref<2x2x6xbf16, #gpu.address_space<global>>
    gpu.memset %cube, %quarter : memref<2x2x6xbf16, #gpu.address_space<global>>, bf16
    %odd = memref.subview %cube[0, 0, 1][2, 2, 3][1, 1, 2] : memref<2x2x6xbf16, #gpu.address_space<global>>
        to memref<2x2x3xbf16, strided<[12, 6, 2], offset: 1>, #gpu.address_space<global>>
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c2, %gz = %c2)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c3) {
      %code = affine.apply affine_map<(z, y, x) -> (z * 100 + y * 10 + x)>(%bz, %by, %tz)
      %word = arith.index_cast %code : index to i32
      %value = arith.sitofp %word : i32 to bf16
      memref.store %value, %odd[%bz, %by, %tz] : memref<2x2x3xbf16, strided<[12, 6, 2], offset: 1>, #gpu.address_space<global>>
      gpu.terminator
    }
    %slab = memref.subview %cube[1, 0, 2][1, 2, 4][1, 1, 1] : memref<2x2x6xbf16, #gpu.address_space<global>>
        to memref<2x4xbf16, strided<[6, 1], offset: 14>, #gpu.address_space<global>>
    %copy = memref.alloc() : memref<2x4xbf16>
    gpu.memcpy %copy, %slab : memref<2x4xbf16>, memref<2x4xbf16, strided<[6, 1], offset: 14>, #gpu.address_space<global>>
    %rows = vector.transfer_read %copy[%c0, %c0], %quarter : memref<2x4xbf16>, vector<2x4xbf16>
    vector.print %rows : vector<2x4xbf16>
    %sum = vector.multi_reduction <maximumf>, %rows, %quarter [0, 1] : vector<2x4xbf16> to bf16
    %third = arith.divf %quarter, %sum : bf16
    vector.print str "ratio: "
    vector.print %third : bf16
    %wide = arith.extf %sum : bf16 to f64
    %erf = math.erf %wide : f64
    vector.print %erf : f64
    return
  }
}
