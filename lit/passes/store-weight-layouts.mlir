// RUN: %opt %s --store-weight-layouts | filecheck %s

// CHECK: %[[W:.*]] = stablehlo.transpose {{.*}} -> tensor<128x2xf32>
// CHECK-NEXT: stablehlo.dot_general %arg0, %[[W]], contracting_dims = [1] x [0]
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<1x128xf32>
  %b = stablehlo.constant dense<2.0> : tensor<1x128xf32>
  %w = stablehlo.concatenate %a, %b, dim = 0 : (tensor<1x128xf32>, tensor<1x128xf32>) -> tensor<2x128xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [1] : (tensor<1x128xf32>, tensor<2x128xf32>) -> tensor<1x2xf32>
  return %0 : tensor<1x2xf32>
}

// -----

// CHECK: %[[K:.*]] = stablehlo.transpose {{.*}} dims = [2, 1, 0]
// CHECK-NEXT: stablehlo.convolution(%arg0, %[[K]]) dim_numbers = [b, f, 0]x[0, i, o]->[b, f, 0]
func.func @main(%x: tensor<1x128x3xf32>) -> tensor<1x2x3xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<1x128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<1x128x1xf32>
  %k = stablehlo.concatenate %a, %b, dim = 0 : (tensor<1x128x1xf32>, tensor<1x128x1xf32>) -> tensor<2x128x1xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x128x3xf32>, tensor<2x128x1xf32>) -> tensor<1x2x3xf32>
  return %0 : tensor<1x2x3xf32>
}
