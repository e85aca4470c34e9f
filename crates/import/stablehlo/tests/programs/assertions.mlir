func.func @main(%a: tensor<?xf32> loc("a"), %b: tensor<?xf32> loc("b")) -> tensor<?xf32> {
  %0 = stablehlo.get_dimension_size %a, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %1 = stablehlo.get_dimension_size %b, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %2 = stablehlo.compare EQ, %1, %0 : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%2, %1) {error_message = "{0} differs", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
  %two = stablehlo.constant dense<2> : tensor<i32>
  %3 = stablehlo.compare GE, %0, %two : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%3) {error_message = "too short"} : (tensor<i1>) -> ()
  return %a : tensor<?xf32>
}
