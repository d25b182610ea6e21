// RUN: %opt %s --channels-last | filecheck %s

// CHECK: %[[X:.*]] = stablehlo.transpose %arg0, dims = [0, 2, 1]
// CHECK-NEXT: %[[Y:.*]] = stablehlo.convolution(%[[X]], %arg1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f]
// CHECK-NEXT: %[[Z:.*]] = stablehlo.negate %[[Y]]
// CHECK-NEXT: stablehlo.transpose %[[Z]], dims = [0, 2, 1]
func.func @main(%x: tensor<1x2x3xf32>, %k: tensor<1x2x2xf32>) -> tensor<1x2x3xf32> {
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[0, i, o]->[b, f, 0], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x3xf32>, tensor<1x2x2xf32>) -> tensor<1x2x3xf32>
  %1 = stablehlo.negate %0 : tensor<1x2x3xf32>
  return %1 : tensor<1x2x3xf32>
}

// -----

// CHECK: stablehlo.convolution(%arg0, %arg1) dim_numbers = [b, f, 0]
func.func @main(%x: tensor<?x2x3xf32>, %k: tensor<1x2x2xf32>) -> tensor<?x2x3xf32> {
  // expected-remark@below {{not static}}
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[0, i, o]->[b, f, 0], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<?x2x3xf32>, tensor<1x2x2xf32>) -> tensor<?x2x3xf32>
  return %0 : tensor<?x2x3xf32>
}

// -----

// expected-remark@below {{there is no convolution}}
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}
