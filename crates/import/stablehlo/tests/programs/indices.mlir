// Windows of two entries, some of which hang over an end.
func.func @main(%x: tensor<4xf32>, %at: tensor<3xi32>) -> (tensor<3x2xf32>, tensor<4xf32>, tensor<2xf32>, tensor<4xf32>) {
  %0 = "stablehlo.gather"(%x, %at) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 2>}> : (tensor<4xf32>, tensor<3xi32>) -> tensor<3x2xf32>
  %updates = stablehlo.constant dense<[[10.0, 20.0], [100.0, 200.0], [1.0e+03, 2.0e+03]]> : tensor<3x2xf32>
  %1 = "stablehlo.scatter"(%x, %at, %updates) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<4xf32>, tensor<3xi32>, tensor<3x2xf32>) -> tensor<4xf32>
  %ends = stablehlo.slice %at [2:3] : (tensor<3xi32>) -> tensor<1xi32>
  %last = stablehlo.reshape %ends : (tensor<1xi32>) -> tensor<i32>
  %2 = stablehlo.dynamic_slice %x, %last, sizes = [2] : (tensor<4xf32>, tensor<i32>) -> tensor<2xf32>
  %zeros = stablehlo.constant dense<0.0> : tensor<2xf32>
  %3 = stablehlo.dynamic_update_slice %x, %zeros, %last : (tensor<4xf32>, tensor<2xf32>, tensor<i32>) -> tensor<4xf32>
  return %0, %1, %2, %3 : tensor<3x2xf32>, tensor<4xf32>, tensor<2xf32>, tensor<4xf32>
}
