// Convolutions, one for each of Winograd's forms.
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
!All = tensor<1x10x10x1xf32>
func.func @main() {
  %size = arith.constant 10 : index
  %any = call @matrix(%size, %size) : (index, index) -> !T
  %plane = tensor.cast %any : !T to tensor<10x10xf32>
  %all = tensor.expand_shape %plane [[0, 1], [2, 3]] output_shape [1, 10, 10, 1] : tensor<10x10xf32> into !All

  %small_image = tensor.extract_slice %all[0, 0, 0, 0] [1, 4, 6, 1] [1, 1, 1, 1] : !All to tensor<1x4x6x1xf32>
  %small_filter = tensor.extract_slice %all[0, 1, 2, 0] [1, 3, 3, 1] [1, 1, 1, 1] : !All to tensor<1x3x3x1xf32>
  %small_start = arith.constant dense<1.0> : tensor<1x2x4x1xf32>
  %small = linalg.conv_2d_nhwc_fhwc {small} ins(%small_image, %small_filter : tensor<1x4x6x1xf32>, tensor<1x3x3x1xf32>)
      outs(%small_start : tensor<1x2x4x1xf32>) -> tensor<1x2x4x1xf32>
  %small_flat = tensor.collapse_shape %small [[0, 1], [2, 3]] : tensor<1x2x4x1xf32> into tensor<2x4xf32>
  %small_shown = tensor.cast %small_flat : tensor<2x4xf32> to !T
  call @show(%small_shown) : (!T) -> ()

  %square_image = tensor.extract_slice %all[0, 0, 0, 0] [1, 9, 10, 1] [1, 1, 1, 1] : !All to tensor<1x9x10x1xf32>
  %square_filter = tensor.extract_slice %all[0, 1, 2, 0] [1, 3, 3, 1] [1, 1, 1, 1] : !All to tensor<1x3x3x1xf32>
  %square_start = arith.constant dense<1.0> : tensor<1x7x8x1xf32>
  %square = linalg.conv_2d_nhwc_fhwc {square} ins(%square_image, %square_filter : tensor<1x9x10x1xf32>, tensor<1x3x3x1xf32>)
      outs(%square_start : tensor<1x7x8x1xf32>) -> tensor<1x7x8x1xf32>
  %square_flat = tensor.collapse_shape %square [[0, 1], [2, 3]] : tensor<1x7x8x1xf32> into tensor<7x8xf32>
  %square_shown = tensor.cast %square_flat : tensor<7x8xf32> to !T
  call @show(%square_shown) : (!T) -> ()

  %wide_image = tensor.extract_slice %all[0, 0, 0, 0] [1, 1, 8, 1] [1, 1, 1, 1] : !All to tensor<1x1x8x1xf32>
  %wide_filter = tensor.extract_slice %all[0, 1, 2, 0] [1, 1, 5, 1] [1, 1, 1, 1] : !All to tensor<1x1x5x1xf32>
  %wide_start = arith.constant dense<1.0> : tensor<1x1x4x1xf32>
  %wide = linalg.conv_2d_nhwc_fhwc {wide} ins(%wide_image, %wide_filter : tensor<1x1x8x1xf32>, tensor<1x1x5x1xf32>)
      outs(%wide_start : tensor<1x1x4x1xf32>) -> tensor<1x1x4x1xf32>
  %wide_flat = tensor.collapse_shape %wide [[0, 1], [2, 3]] : tensor<1x1x4x1xf32> into tensor<1x4xf32>
  %wide_shown = tensor.cast %wide_flat : tensor<1x4xf32> to !T
  call @show(%wide_shown) : (!T) -> ()
  return
}
