// Less common ops on both sides: recursion in a kernel, clusters on an async `gpu.launch`, managed memory, a vector
// as an argument, parallel loops, maths from the host's C library, and `memref.realloc`.

memref.global "private" constant @tab : memref<4xi32> = dense<[1,2,3,4]>
func.func private @fib(%n: i32) -> i32 {
  %c2 = arith.constant 2 : i32
  %c1 = arith.constant 1 : i32
  %s = arith.cmpi slt, %n, %c2 : i32
  cf.cond_br %s, ^a, ^b
^a: return %n : i32
^b:
  %x = arith.subi %n, %c1 : i32
  %y = arith.subi %n, %c2 : i32
  %p = call @fib(%x) : (i32) -> i32
  %q = call @fib(%y) : (i32) -> i32
  %r = arith.addi %p, %q : i32
  return %r : i32
}
func.func @main() {
  %c1 = arith.constant 1 : index
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c2 = arith.constant 2 : index
  %m = gpu.alloc host_shared () : memref<4xi32>
  %vv = arith.constant dense<[1.5, 2.5, 3.5]> : vector<3xf32>
  %w = vector.extract %vv[1] : f32 from vector<3xf32>
  %z = arith.addf %vv, %vv : vector<3xf32>
  %t = gpu.wait async
  %t2 = gpu.launch async [%t] clusters(%cx, %cy, %cz) in (%ccx = %c2, %ccy = %c1, %ccz = %c1) blocks(%bx, %by, %bz) in (%gx = %c4, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %g = memref.get_global @tab : memref<4xi32>
    %e = memref.load %g[%bx] : memref<4xi32>
    %f = func.call @fib(%e) : (i32) -> i32
    %zz = vector.extract %z[2] : f32 from vector<3xf32>
    %zi = arith.fptosi %zz : f32 to i32
    %k = scf.index_switch %cx -> i32 case 0 { scf.yield %zi : i32 } default { scf.yield %e : i32 }
    %n = math.isnan %zz : f32
    %cl = math.clampf %zz to [%w, %zz] : f32
    %s, %co = math.sincos %cl : f32
    %pi = math.fpowi %s, %e : f32, i32
    %er = math.erfc %pi : f32
    %i = arith.fptosi %er : f32 to i32
    %ni = arith.extui %n : i1 to i32
    %o0 = arith.addi %f, %k : i32
    %o1 = arith.addi %o0, %ni : i32
    %o = arith.addi %o1, %i : i32
    memref.store %o, %m[%bx] : memref<4xi32>
    gpu.terminator
  }
  gpu.wait [%t2]
  %v = vector.load %m[%c0] : memref<4xi32>, vector<4xi32>
  vector.print %v : vector<4xi32>
  %zero = arith.constant 0 : i32
  %sum = scf.parallel (%i) = (%c0) to (%c4) step (%c1) init(%zero) -> i32 {
    %e = memref.load %m[%i] : memref<4xi32>
    scf.reduce(%e : i32) { ^bb0(%a: i32, %b: i32): %c = arith.addi %a, %b : i32  scf.reduce.return %c : i32 }
  }
  scf.forall (%i) in (2) { vector.print %i : index }
  %h = arith.constant 1.5 : f16
  %he = math.tanh %h : f16
  %hb = math.erf %h : f16
  vector.print %he : f16
  vector.print %hb : f16
  %cb = math.cbrt %w : f32
  %ec = math.erfc %w : f32
  %ah = math.asinh %w : f32
  vector.print %cb : f32
  vector.print %ec : f32
  vector.print %ah : f32
  %re = memref.alloc() : memref<4xi32>
  %r2 = memref.realloc %re : memref<4xi32> to memref<8xi32>
  memref.store %sum, %r2[%c4] : memref<8xi32>
  %l = memref.load %r2[%c4] : memref<8xi32>
  vector.print %l : i32
  return
}
