// TOSA: a quantised convolution with its rescale, pooling, a reshape, a branch and a loop.
!Zero = tensor<1xi8>
!Row = tensor<8xf32>
func.func @main() {
  %image = "tosa.const"() <{values = dense<[[[[5], [-7], [20], [3]], [[90], [1], [-60], [8]], [[0], [33], [2], [-4]],
      [[17], [-128], [9], [127]]]]> : tensor<1x4x4x1xi8>}> : () -> tensor<1x4x4x1xi8>
  %filter = "tosa.const"() <{values = dense<[[[[1], [-2]], [[3], [4]]], [[[-5], [6]], [[7], [0]]]]> : tensor<2x2x2x1xi8>}>
      : () -> tensor<2x2x2x1xi8>
  %bias = "tosa.const"() <{values = dense<[10, -20]> : tensor<2xi32>}> : () -> tensor<2xi32>
  %point = "tosa.const"() <{values = dense<-3> : !Zero}> : () -> !Zero
  %none = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
  %multiplier = "tosa.const"() <{values = dense<[1073741824, 1518500250]> : tensor<2xi32>}> : () -> tensor<2xi32>
  %shift = "tosa.const"() <{values = dense<[32, 34]> : tensor<2xi8>}> : () -> tensor<2xi8>
  %sums = tosa.conv2d %image, %filter, %bias, %point, %point
      {acc_type = i32, dilation = array<i64: 1, 1>, pad = array<i64: 1, 0, 1, 0>, stride = array<i64: 1, 1>}
      : (tensor<1x4x4x1xi8>, tensor<2x2x2x1xi8>, tensor<2xi32>, !Zero, !Zero) -> tensor<1x4x4x2xi32>
  %scaled = tosa.rescale %sums, %multiplier, %shift, %none, %point
      {scale32 = true, rounding_mode = DOUBLE_ROUND, per_channel = true, input_unsigned = false, output_unsigned = false}
      : (tensor<1x4x4x2xi32>, tensor<2xi32>, tensor<2xi8>, tensor<1xi32>, !Zero) -> tensor<1x4x4x2xi8>
  %pooled = tosa.avg_pool2d %scaled, %point, %point
      {acc_type = i32, kernel = array<i64: 2, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}
      : (tensor<1x4x4x2xi8>, !Zero, !Zero) -> tensor<1x2x2x2xi8>
  %shape = tosa.const_shape {values = dense<8> : tensor<1xindex>} : () -> !tosa.shape<1>
  %flat = tosa.reshape %pooled, %shape : (tensor<1x2x2x2xi8>, !tosa.shape<1>) -> tensor<8xi8>
  %start = tosa.cast %flat : (tensor<8xi8>) -> !Row

  %limit = "tosa.const"() <{values = dense<500.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %grown = tosa.while_loop (%x = %start) : (!Row) -> !Row {
    %most = tosa.reduce_max %x {axis = 0 : i32} : (!Row) -> tensor<1xf32>
    %goes_on = tosa.greater %limit, %most : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xi1>
    %scalar = tosa.const_shape {values = dense<> : tensor<0xindex>} : () -> !tosa.shape<0>
    %flag = tosa.reshape %goes_on, %scalar : (tensor<1xi1>, !tosa.shape<0>) -> tensor<i1>
    tosa.yield %flag : tensor<i1>
  } do {
  ^bb0(%x: !Row):
    %twice = tosa.add %x, %x : (!Row, !Row) -> !Row
    tosa.yield %twice : !Row
  }
  %place = tosa.argmax %grown {axis = 0 : i32} : (!Row) -> tensor<i32>
  %first = "tosa.const"() <{values = dense<0> : tensor<i32>}> : () -> tensor<i32>
  %is_first = tosa.equal %place, %first : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %result = tosa.cond_if %is_first : tensor<i1> -> !Row {
    tosa.yield %start : !Row
  } else {
    %reversed = tosa.reverse %grown {axis = 0 : i32} : (!Row) -> !Row
    tosa.yield %reversed : !Row
  }
  %c0 = arith.constant 0 : index
  %pad = arith.constant 0.0 : f32
  %shown = vector.transfer_read %result[%c0], %pad : !Row, vector<8xf32>
  vector.print %shown : vector<8xf32>
  return
}
