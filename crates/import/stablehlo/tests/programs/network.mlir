#loc1 = loc("images")
module @network attributes {mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<?x4x4x2xf32> loc(#loc1)) -> (tensor<?x3xf32> {jax.result_info = "scores"}) {
    %zero = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %filters = stablehlo.constant dense<0.25> : tensor<2x2x1x2xf32>
    %0 = stablehlo.convolution(%arg0, %filters) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 1], pad = [[0, 1], [1, -1]], lhs_dilate = [2, 1], reverse = [true, false]} {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (tensor<?x4x4x2xf32>, tensor<2x2x1x2xf32>) -> tensor<?x4x3x2xf32> loc(#loc2)
    %1 = "stablehlo.reduce_window"(%0, %lowest) <{padding = dense<0> : tensor<4x2xi64>, window_dimensions = array<i64: 1, 2, 3, 1>, window_strides = array<i64: 1, 2, 1, 1>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.maximum %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }) : (tensor<?x4x3x2xf32>, tensor<f32>) -> tensor<?x2x1x2xf32>
    %batch = stablehlo.get_dimension_size %arg0, dim = 0 : (tensor<?x4x4x2xf32>) -> tensor<i32>
    %rows = stablehlo.reshape %batch : (tensor<i32>) -> tensor<1xi32>
    %four = stablehlo.constant dense<4> : tensor<1xi32>
    %shape = stablehlo.concatenate %rows, %four, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %2 = stablehlo.dynamic_reshape %1, %shape : (tensor<?x2x1x2xf32>, tensor<2xi32>) -> tensor<?x4xf32>
    %3 = stablehlo.iota dim = 1 : tensor<4x3xf32>
    %4 = stablehlo.dot_general %2, %3, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<?x4xf32>, tensor<4x3xf32>) -> tensor<?x3xf32>
    %three = stablehlo.constant dense<3> : tensor<1xi32>
    %wide = stablehlo.concatenate %rows, %three, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %5 = stablehlo.reduce(%4 init: %lowest) applies stablehlo.maximum across dimensions = [1] : (tensor<?x3xf32>, tensor<f32>) -> tensor<?xf32>
    %6 = stablehlo.dynamic_broadcast_in_dim %5, %wide, dims = [0] : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x3xf32>
    %7 = stablehlo.subtract %4, %6 : tensor<?x3xf32>
    %8 = stablehlo.exponential %7 : tensor<?x3xf32>
    %9 = stablehlo.reduce(%8 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<?x3xf32>, tensor<f32>) -> tensor<?xf32>
    %10 = stablehlo.dynamic_broadcast_in_dim %9, %wide, dims = [0] : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x3xf32>
    %11 = stablehlo.divide %8, %10 : tensor<?x3xf32>
    return %11 : tensor<?x3xf32> loc(unknown)
  } loc(unknown)
}
#loc2 = loc("network/conv"(callsite("f"("model.py":3:1 to :9) at #loc1)))
