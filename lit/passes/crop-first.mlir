// RUN: %opt %s --crop-first | filecheck %s

// CHECK: %[[X:.*]] = stablehlo.slice %arg0 [0:1, 1:2, 0:3]
// CHECK-NEXT: stablehlo.convolution(%[[X]], %arg1) {{.*}} window = {pad = {{\[\[}}0, 1]]}
func.func @main(%x: tensor<1x2x3xf32>, %k: tensor<1x3x1xf32>) -> tensor<1x2x1xf32> {
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[-1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x3xf32>, tensor<1x3x1xf32>) -> tensor<1x2x1xf32>
  return %0 : tensor<1x2x1xf32>
}

// -----

// CHECK: %[[X:.*]] = stablehlo.slice %arg0 [1:3]
// CHECK-NEXT: stablehlo.pad %[[X]], %arg1, low = [2], high = [0], interior = [2]
func.func @main(%x: tensor<4xf32>, %fill: tensor<f32>) -> tensor<7xf32> {
  %0 = stablehlo.pad %x, %fill, low = [-1], high = [-3], interior = [2] : (tensor<4xf32>, tensor<f32>) -> tensor<6xf32>
  // expected-remark@below {{it crops nothing}}
  %1 = stablehlo.pad %0, %fill, low = [1], high = [0], interior = [0] : (tensor<6xf32>, tensor<f32>) -> tensor<7xf32>
  return %1 : tensor<7xf32>
}
