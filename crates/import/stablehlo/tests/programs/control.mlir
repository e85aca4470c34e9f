// The running sums of a vector by a scan, and one of three branches.
func.func @main(%x: tensor<?xf32>, %index: tensor<i32>) -> (tensor<?xf32>, tensor<f32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %nothing = stablehlo.constant dense<0.0> : tensor<1xf32>
  %len = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %0:4 = stablehlo.while(%xs = %x, %i = %zero, %sum = %nothing, %sums = %x) : tensor<?xf32>, tensor<i32>, tensor<1xf32>, tensor<?xf32>
  cond {
    %more = stablehlo.compare LT, %i, %len, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %entry = stablehlo.dynamic_slice %xs, %i, sizes = [1] : (tensor<?xf32>, tensor<i32>) -> tensor<1xf32>
    %total = func.call @plus(%sum, %entry) : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
    %rows = stablehlo.dynamic_update_slice %sums, %total, %i : (tensor<?xf32>, tensor<1xf32>, tensor<i32>) -> tensor<?xf32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %xs, %next, %total, %rows : tensor<?xf32>, tensor<i32>, tensor<1xf32>, tensor<?xf32>
  }
  %last = stablehlo.reshape %0#2 : (tensor<1xf32>) -> tensor<f32>
  %1 = "stablehlo.case"(%index) ({
    stablehlo.return %last : tensor<f32>
  }, {
    %negated = stablehlo.negate %last : tensor<f32>
    stablehlo.return %negated : tensor<f32>
  }, {
    %squared = chlo.square %last : tensor<f32> -> tensor<f32>
    stablehlo.return %squared : tensor<f32>
  }) : (tensor<i32>) -> tensor<f32>
  return %0#3, %1 : tensor<?xf32>, tensor<f32>
}
func.func private @plus(%a: tensor<1xf32>, %b: tensor<1xf32>) -> tensor<1xf32> {
  %0 = stablehlo.add %a, %b : tensor<1xf32>
  return %0 : tensor<1xf32>
}
