// Tasks, modules inside modules, a script, a kernel with bare pointers, large globals, and contractions of any kind.
module attributes {gpu.container_module} {
memref.global "private" @threes : memref<5000x4000xi8> = dense<3>
memref.global "private" constant @sevens : memref<17000000xi32> = dense<7>
func.func private @helper() -> i32 {
  %one = arith.constant 1 : i32
  return %one : i32
}
module @inner {
  func.func private @helper() -> f32 {
    %two = arith.constant 2.0 : f32
    return %two : f32
  }
  func.func @other() -> f32 {
    %two = call @helper() : () -> f32
    return %two : f32
  }
}
module attributes {transform.with_named_sequence} {
  // remark: this script is not applied
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) { transform.yield }
}
gpu.module @lowered {
  llvm.func @set(%to: !llvm.ptr, %value: i32) attributes {gpu.kernel, nvvm.kernel} {
    llvm.store %value, %to : i32, !llvm.ptr
    llvm.return
  }
}
async.func private @square(%value: !async.value<index>) -> (!async.token, !async.value<index>) {
  %x = async.await %value : !async.value<index>
  %y = arith.muli %x, %x : index
  return %y : index
}
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %far = arith.constant 3999 : index
  %cells = gpu.alloc host_shared () : memref<3xi32>
  %group = async.create_group %c2 : !async.group
  %started, %two = async.execute -> !async.value<index> { async.yield %c2 : index }
  %squared, %four = async.call @square(%two) : (!async.value<index>) -> (!async.token, !async.value<index>)
  %launched = async.execute [%started, %squared] (%four as %value: !async.value<index>) {
    %last = memref.subview %cells[2] [1] [1] : memref<3xi32> to memref<1xi32, strided<[1], offset: 2>>
    gpu.launch_func @lowered::@set blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
        args(%last : memref<1xi32, strided<[1], offset: 2>>, %value : index)
    async.yield
  }
  %first = async.add_to_group %started, %group : !async.token
  %second = async.add_to_group %launched, %group : !async.token
  async.await_all %group
  vector.print %second : index

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %sevens = memref.get_global @sevens : memref<17000000xi32>
    %seven = memref.load %sevens[%far] : memref<17000000xi32>
    %front = memref.subview %cells[0] [2] [1] : memref<3xi32> to memref<2xi32, strided<[1]>>
    linalg.fill ins(%seven : i32) outs(%front : memref<2xi32, strided<[1]>>)
    gpu.terminator
  }
  %one = call @helper() : () -> i32
  memref.store %one, %cells[%c0] : memref<3xi32>
  %all = vector.load %cells[%c0] : memref<3xi32>, vector<3xi32>
  vector.print %all : vector<3xi32>

  // A later use finds what an earlier one stored.
  scf.for %round = %c0 to %c2 step %c1 {
    %threes = memref.get_global @threes : memref<5000x4000xi8>
    %x = memref.load %threes[%far, %far] : memref<5000x4000xi8>
    %y = arith.addi %x, %x : i8
    memref.store %y, %threes[%far, %far] : memref<5000x4000xi8>
    vector.print %y : i8
  }

  %bytes = arith.constant dense<[[100, -2], [3, 4]]> : vector<2x2xi8>
  %start = arith.constant dense<[[0, 0], [0, 50]]> : vector<2x2xi32>
  %most = vector.contract {iterator_types = ["parallel", "parallel", "reduction"], kind = #vector.kind<maxsi>, indexing_maps = [
      affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (n, m)>]}
      %bytes, %bytes, %start : vector<2x2xi8>, vector<2x2xi8> into vector<2x2xi32>
  vector.print %most : vector<2x2xi32>
  return
}
}
