// passes: mosaic-outline
// The helper is valid only on the device, so it leaves the host. A grid of no blocks is not promised to the kernel.
func.func @lane() -> index {
  %lane = gpu.lane_id
  return %lane : index
}
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c0, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %lane = func.call @lane() : () -> index
    gpu.terminator
  }
  return
}
