// RUN: %opt %s --expand-batch-norms | filecheck %s

// CHECK-NOT: batch_norm
// CHECK: stablehlo.subtract %arg0
// CHECK: stablehlo.rsqrt
func.func @main(%x: tensor<2x2xf32>, %a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2x2xf32> {
  %0 = "stablehlo.batch_norm_inference"(%x, %a, %b, %b, %a) {epsilon = 0.5 : f32, feature_index = 1 : i64}
    : (tensor<2x2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}
