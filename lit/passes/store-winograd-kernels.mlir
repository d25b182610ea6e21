// RUN: %opt %s --store-winograd-kernels | filecheck %s

// CHECK: stablehlo.optimization_barrier {callmodule.stored = "winograd"} {{.*}}tensor<36x32x32xf32>
// CHECK: stablehlo.convolution
func.func @main(%x: tensor<1x3x3x32xf32>) -> tensor<1x1x1x32xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<3x3x32x16xf32>
  %b = stablehlo.constant dense<2.0> : tensor<3x3x32x16xf32>
  %k = stablehlo.concatenate %a, %b, dim = 3 : (tensor<3x3x32x16xf32>, tensor<3x3x32x16xf32>) -> tensor<3x3x32x32xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x3x3x32xf32>, tensor<3x3x32x32xf32>) -> tensor<1x1x1x32xf32>
  return %0 : tensor<1x1x1x32xf32>
}

// -----

// CHECK-NOT: callmodule.stored
func.func @main(%x: tensor<1x3x3x32xf32>) -> tensor<1x1x1x32xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<3x3x32x16xf32>
  %b = stablehlo.constant dense<2.0> : tensor<3x3x32x16xf32>
  %k = stablehlo.concatenate %a, %b, dim = 3 : (tensor<3x3x32x16xf32>, tensor<3x3x32x16xf32>) -> tensor<3x3x32x32xf32>
  // expected-remark@below {{with stride 1}}
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x3x3x32xf32>, tensor<3x3x32x32xf32>) -> tensor<1x1x1x32xf32>
  return %0 : tensor<1x1x1x32xf32>
}
