// passes: mosaic-normalize,mosaic-mark-loops
// Only the loop without a count is polled.
gpu.module @m {
  func.func @f(%ok: i1) {
    cf.assert %ok, "no"
    affine.for %i = 0 to 8 {
    }
    cf.br ^again
  ^again:
    cf.cond_br %ok, ^again, ^done
  ^done:
    return
  }
}
