// RUN: %opt %s --mark-kernels | filecheck %s

// CHECK: %[[K:.*]] = stablehlo.optimization_barrier {callmodule.stored = "finite"}
// CHECK-NEXT: stablehlo.convolution(%arg0, %[[K]])
func.func @main(%x: tensor<1x2x1xf32>) -> tensor<1x1x1xf32> {
  %k = stablehlo.constant dense<[[[1.0]], [[10.0]]]> : tensor<2x1x1xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x1xf32>, tensor<2x1x1xf32>) -> tensor<1x1x1xf32>
  return %0 : tensor<1x1x1xf32>
}

// -----

// CHECK: callmodule.stored = "not-finite"
func.func @main(%x: tensor<1x2x1xf32>) -> tensor<1x1x1xf32> {
  %a = stablehlo.constant dense<[[[1.0]], [[3.0e38]]]> : tensor<2x1x1xf32>
  %k = stablehlo.add %a, %a : tensor<2x1x1xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x1xf32>, tensor<2x1x1xf32>) -> tensor<1x1x1xf32>
  return %0 : tensor<1x1x1xf32>
}
