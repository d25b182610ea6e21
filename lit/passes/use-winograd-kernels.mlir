// RUN: %opt %s --use-winograd-kernels | filecheck %s

// CHECK: stablehlo.gather
// CHECK: stablehlo.dot_general %{{.*}}, %arg1, batching_dims = [0] x [0]
// CHECK-NOT: stablehlo.convolution
// CHECK: return
func.func @main(%x: tensor<1x4x4x1xf32>, %stack: tensor<16x1x1xf32>, %back: tensor<9x16xf32>) -> tensor<1x2x2x1xf32> {
  %m = stablehlo.optimization_barrier {callmodule.stored = "winograd"} %stack : tensor<16x1x1xf32>
  %flat = stablehlo.dot_general %back, %m, contracting_dims = [1] x [0] : (tensor<9x16xf32>, tensor<16x1x1xf32>) -> tensor<9x1x1xf32>
  %k = stablehlo.reshape %flat : (tensor<9x1x1xf32>) -> tensor<3x3x1x1xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x4x4x1xf32>, tensor<3x3x1x1xf32>) -> tensor<1x2x2x1xf32>
  return %0 : tensor<1x2x2x1xf32>
}

// -----

// CHECK: stablehlo.convolution
func.func @main(%x: tensor<1x4x4x1xf32>, %k: tensor<3x3x1x1xf32>) -> tensor<1x2x2x1xf32> {
  // expected-remark@below {{not stored for Winograd}}
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x4x4x1xf32>, tensor<3x3x1x1xf32>) -> tensor<1x2x2x1xf32>
  return %0 : tensor<1x2x2x1xf32>
}
