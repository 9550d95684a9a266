// Quantized types, variables, shapes, scatters and complex numbers, as exported models have them.
!Bytes = tensor<3x!quant.uniform<i8:f32, 0.5:3>>
!Finer = tensor<3x!quant.uniform<i8:f32, 0.25:3>>
!Row = tensor<3xf32>
tosa.variable @total = dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
ml_program.global private mutable @unused(dense<0> : tensor<i64>) : tensor<i64>
func.func private @show(%row: !Row) {
  %c0 = arith.constant 0 : index
  %pad = arith.constant 0.0 : f32
  %all = vector.transfer_read %row[%c0], %pad : !Row, vector<3xf32>
  vector.print %all : vector<3xf32>
  return
}
func.func @step(%x: !Row) -> !Row {
  %bytes = quant.qcast %x : !Row to !Bytes
  %point = "tosa.const"() <{values = dense<3> : tensor<1xi8>}> : () -> tensor<1xi8>
  %multiplier = "tosa.const"() <{values = dense<1073741824> : tensor<1xi32>}> : () -> tensor<1xi32>
  %shift = "tosa.const"() <{values = dense<29> : tensor<1xi8>}> : () -> tensor<1xi8>
  %finer = tosa.rescale %bytes, %multiplier, %shift, %point, %point
      {scale32 = true, rounding_mode = SINGLE_ROUND, per_channel = false, input_unsigned = false, output_unsigned = false}
      : (!Bytes, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi8>) -> !Finer
  %same = quant.dcast %finer : !Finer to !Row
  %old = tosa.variable_read @total : !Row
  %new = tosa.add %old, %same : (!Row, !Row) -> !Row
  tosa.variable_write @total, %new : !Row
  return %new : !Row
}
func.func @length(%x: tensor<?xf32>) -> index {
  %c0 = arith.constant 0 : index
  %shape = shape.shape_of %x : tensor<?xf32> -> tensor<1xindex>
  %length = shape.get_extent %shape, %c0 : tensor<1xindex>, index -> index
  return %length : index
}
func.func @main() {
  %x = arith.constant dense<[0.5, -2.0, 7.5]> : !Row
  %once = call @step(%x) : (!Row) -> !Row
  %twice = call @step(%x) : (!Row) -> !Row
  call @show(%once) : (!Row) -> ()
  call @show(%twice) : (!Row) -> ()
  %any = tensor.cast %x : !Row to tensor<?xf32>
  %length = call @length(%any) : (tensor<?xf32>) -> index
  vector.print %length : index

  %rows = arith.constant dense<[[[1.0, 2.0, 3.0]], [[4.0, 5.0, 6.0]]]> : tensor<2x1x3xf32>
  %nines = arith.constant dense<9.0> : tensor<3x3xf32>
  %places = arith.constant dense<[[2], [0]]> : tensor<2x1xi32>
  %table = tensor.scatter %rows into %nines[%places] scatter_dims([0]) unique
      : (tensor<2x1x3xf32>, tensor<3x3xf32>, tensor<2x1xi32>) -> tensor<3x3xf32>
  %seven = arith.constant dense<[7.0]> : tensor<1xf32>
  %place = arith.constant dense<[[2, 1]]> : tensor<1x2xindex>
  %changed = tensor.scatter %seven into %table[%place] scatter_dims([0, 1]) unique
      : (tensor<1xf32>, tensor<3x3xf32>, tensor<1x2xindex>) -> tensor<3x3xf32>
  %column = tensor.extract_slice %table[0, 1] [3, 1] [1, 1] : tensor<3x3xf32> to !Row
  %last = tensor.extract_slice %changed[2, 0] [1, 3] [1, 1] : tensor<3x3xf32> to !Row
  call @show(%column) : (!Row) -> ()
  call @show(%last) : (!Row) -> ()

  %points = arith.constant dense<[(3.0, 4.0), (0.0, -2.0), (-5.0, 12.0)]> : tensor<3xcomplex<f32>>
  %lengths = linalg.map { complex.abs } ins(%points : tensor<3xcomplex<f32>>) outs(%x : !Row)
  call @show(%lengths) : (!Row) -> ()
  return
}
