// A product and its epilogue, for scripts and pipelines to work on.
!T = tensor<?x?xf32>
func.func private @matrix(%rows: index, %columns: index) -> !T {
  %m = tensor.generate %rows, %columns {
  ^bb0(%i: index, %j: index):
    %n = affine.apply affine_map<(i, j) -> ((i * 5 + j * 3) mod 7 - 3)>(%i, %j)
    %w = arith.index_cast %n : index to i32
    %x = arith.sitofp %w : i32 to f32
    tensor.yield %x : f32
  } : !T
  return %m : !T
}
// Prints a number that depends on each element and its place.
func.func private @show(%m: !T) {
  %zero = arith.constant dense<0> : tensor<i32>
  %hash = linalg.reduce ins(%m : !T) outs(%zero : tensor<i32>) dimensions = [0, 1] (%x: f32, %h: i32) {
    %factor = arith.constant 31 : i32
    %whole = math.roundeven %x : f32
    %w = arith.fptosi %whole : f32 to i32
    %scaled = arith.muli %h, %factor : i32
    %next = arith.addi %scaled, %w : i32
    linalg.yield %next : i32
  }
  %h = tensor.extract %hash[] : tensor<i32>
  vector.print %h : i32
  return
}
!A = tensor<32x24xf16>
!B = tensor<24x48xf16>
!C = tensor<32x48xf32>
func.func @layer(%a: !A, %b: !B, %c: !C) -> !C {
  %one = arith.constant 1.0 : f32
  %empty = tensor.empty() : !C
  %ones = linalg.fill ins(%one : f32) outs(%empty : !C) -> !C
  %product = linalg.matmul ins(%a, %b : !A, !B) outs(%ones : !C) -> !C
  %sum = linalg.add ins(%product, %c : !C, !C) outs(%empty : !C) -> !C
  return %sum : !C
}
func.func @main() {
  %size = arith.constant 48 : index
  %all = call @matrix(%size, %size) : (index, index) -> !T
  %narrow = tensor.generate %size, %size {
  ^bb0(%i: index, %j: index):
    %x = tensor.extract %all[%i, %j] : !T
    %y = arith.truncf %x : f32 to f16
    tensor.yield %y : f16
  } : tensor<?x?xf16>
  %a = tensor.extract_slice %narrow[1, 2] [32, 24] [1, 1] : tensor<?x?xf16> to !A
  %b = tensor.extract_slice %narrow[3, 0] [24, 48] [1, 1] : tensor<?x?xf16> to !B
  %c = tensor.extract_slice %all[0, 0] [32, 48] [1, 1] : !T to !C
  %result = call @layer(%a, %b, %c) : (!A, !B, !C) -> !C
  %shown = tensor.cast %result : !C to !T
  call @show(%shown) : (!T) -> ()
  return
}
