// Gathers, expanding and compressing accesses, an outer product written through a transposed view, and a
// two-dimensional store of bf16 maths.

func.func @main() {
  %c1 = arith.constant 1 : index
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %m = memref.alloc() : memref<64xf32>
  %u = memref.cast %m : memref<64xf32> to memref<*xf32>
  gpu.host_register %u : memref<*xf32>
  affine.parallel (%i) = (0) to (64) { %k = arith.index_cast %i : index to i32  %f = arith.sitofp %k : i32 to f32  affine.store %f, %m[%i] : memref<64xf32> }
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %idx = arith.constant dense<[5, 1, 9, 3]> : vector<4xi32>
    %mask = vector.constant_mask [3] : vector<4xi1>
    %pad = arith.constant dense<-1.0> : vector<4xf32>
    %g = vector.gather %m[%c0][%idx], %mask, %pad : memref<64xf32>, vector<4xi32>, vector<4xi1>, vector<4xf32> into vector<4xf32>
    %e = vector.expandload %m[%c32], %mask, %g : memref<64xf32>, vector<4xi1>, vector<4xf32> into vector<4xf32>
    %o = vector.outerproduct %g, %e : vector<4xf32>, vector<4xf32>
    %r = memref.reinterpret_cast %m to offset: [0], sizes: [8, 8], strides: [8, 1] : memref<64xf32> to memref<8x8xf32>
    %tr = memref.transpose %r (i, j) -> (j, i) : memref<8x8xf32> to memref<8x8xf32, strided<[1, 8]>>
    vector.transfer_write %o, %tr[%c0, %c0] : vector<4x4xf32>, memref<8x8xf32, strided<[1, 8]>>
    %d:2 = affine.delinearize_index %c32 into (5, 7) : index, index
    %l = affine.linearize_index [%d#0, %d#1] by (5, 7) : index
    %st = vector.step : vector<4xindex>
    %sf = arith.index_cast %st : vector<4xindex> to vector<4xi32>
    %bb = arith.sitofp %sf : vector<4xi32> to vector<4xbf16>
    %b2 = math.exp %bb : vector<4xbf16>
    %b3 = arith.extf %b2 : vector<4xbf16> to vector<4xf32>
    %two = vector.shape_cast %b3 : vector<4xf32> to vector<2x2xf32>
    %r0 = memref.expand_shape %m [[0, 1]] output_shape [32, 2] : memref<64xf32> into memref<32x2xf32>
    %c30 = arith.constant 30 : index
    vector.store %two, %r0[%c30, %c0] : memref<32x2xf32>, vector<2x2xf32>
    vector.compressstore %m[%l], %mask, %g : memref<64xf32>, vector<4xi1>, vector<4xf32>
    gpu.terminator
  }
  %v = vector.load %m[%c0] : memref<64xf32>, vector<64xf32>
  vector.print %v : vector<64xf32>
  return
}
