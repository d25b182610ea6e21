// RUN: %opt %s --pair-channels | filecheck %s

// CHECK: stablehlo.convolution{{.*}} (tensor<1x1x4xf64>, tensor<1x2x2xf64>) -> tensor<1x1x2xf64>
func.func @main(%x: tensor<1x1x2xf64>, %k: tensor<1x1x2xf64>) -> tensor<1x1x2xf64> {
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
    : (tensor<1x1x2xf64>, tensor<1x1x2xf64>) -> tensor<1x1x2xf64>
  return %0 : tensor<1x1x2xf64>
}
