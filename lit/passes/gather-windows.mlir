// RUN: %opt %s --gather-windows | filecheck %s

// CHECK: "stablehlo.gather"
// CHECK: stablehlo.dot_general {{.*}} (tensor<4x1024xf32>, tensor<1024x256xf32>)
// CHECK-NOT: stablehlo.convolution
func.func @main(%x: tensor<1x3x3x256xf32>, %k: tensor<2x2x256x256xf32>) -> tensor<1x2x2x256xf32> {
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x3x3x256xf32>, tensor<2x2x256x256xf32>) -> tensor<1x2x2x256xf32>
  return %0 : tensor<1x2x2x256xf32>
}
