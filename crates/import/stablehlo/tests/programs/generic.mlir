"builtin.module"() ({
  "func.func"() <{function_type = (tensor<5xi32>, tensor<i1>) -> (tensor<5xi32>, tensor<i32>, tensor<?xi32>), sym_name = "main", arg_attrs = [{tf_saved_model.index_path = ["a \22b\22"]}, {}]}> ({
  ^bb0(%x: tensor<5xi32>, %flag: tensor<i1>):
    %0 = "stablehlo.sort"(%x) ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %c = "stablehlo.compare"(%a, %b) {comparison_direction = #stablehlo<comparison_direction GT>} : (tensor<i32>, tensor<i32>) -> tensor<i1>
      "stablehlo.return"(%c) : (tensor<i1>) -> ()
    }) : (tensor<5xi32>) -> tensor<5xi32>
    %zero = "stablehlo.constant"() {value = dense<"0x00000000"> : tensor<i32>} : () -> tensor<i32>
    // The first entry that is not zero.
    %1 = "stablehlo.reduce"(%x, %zero) ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %c = "stablehlo.convert"(%a) : (tensor<i32>) -> tensor<i1>
      %d = "stablehlo.select"(%c, %a, %b) : (tensor<i1>, tensor<i32>, tensor<i32>) -> tensor<i32>
      "stablehlo.return"(%d) : (tensor<i32>) -> ()
    }) {dimensions = dense<0> : tensor<1xi64>} : (tensor<5xi32>, tensor<i32>) -> tensor<i32>
    %2 = "stablehlo.if"(%flag) ({
      %len = "stablehlo.reshape"(%1) : (tensor<i32>) -> tensor<1xi32>
      %count = "stablehlo.dynamic_iota"(%len) {iota_dimension = 0 : i64} : (tensor<1xi32>) -> tensor<?xi32>
      "stablehlo.return"(%count) : (tensor<?xi32>) -> ()
    }, {
      %padded = "stablehlo.pad"(%x, %1) {edge_padding_low = array<i64: -6>, edge_padding_high = array<i64: 1>, interior_padding = array<i64: 1>} : (tensor<5xi32>, tensor<i32>) -> tensor<?xi32>
      "stablehlo.return"(%padded) : (tensor<?xi32>) -> ()
    }) : (tensor<i1>) -> tensor<?xi32>
    "func.return"(%0, %1, %2) : (tensor<5xi32>, tensor<i32>, tensor<?xi32>) -> ()
  }) : () -> ()
}) : () -> ()
