// passes: mosaic-expand-vector,canonicalize
// Upstream's pass for this op skips a gpu.func.
gpu.module @m {
  gpu.func @f(%x: vector<2x2xf32>, %start: vector<2xf32>) -> vector<2xf32> {
    %sums = vector.multi_reduction <add>, %x, %start [0] : vector<2x2xf32> to vector<2xf32>
    gpu.return %sums : vector<2xf32>
  }
}
