// passes: mosaic-expand-device
// A shared allocation becomes a global, and printf gets whole ints.
gpu.module @m {
  gpu.func @k(%byte: i8, %flag: i1, %pair: vector<2xf32>) kernel {
    %buffer = memref.alloc() : memref<8xf32, 3>
    gpu.printf "%d %d\n", %byte, %flag : i8, i1
    vector.print %pair : vector<2xf32>
    memref.dealloc %buffer : memref<8xf32, 3>
    gpu.return
  }
}
