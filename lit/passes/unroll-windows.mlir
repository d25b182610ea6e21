// RUN: %opt %s --unroll-windows | filecheck %s

// CHECK: %[[A:.*]] = stablehlo.slice %{{.*}} [0:3:2]
// CHECK-NEXT: %[[B:.*]] = stablehlo.slice %{{.*}} [1:4:2]
// CHECK-NEXT: stablehlo.maximum %[[A]], %[[B]]
func.func @main(%x: tensor<4xf32>) -> tensor<2xf32> {
  %start = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %0 = "stablehlo.reduce_window"(%x, %start) <{window_dimensions = array<i64: 2>, window_strides = array<i64: 2>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %max = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %max : tensor<f32>
  }) : (tensor<4xf32>, tensor<f32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// -----

// CHECK: stablehlo.reduce_window
func.func @main(%x: tensor<4xf32>) -> tensor<2xf32> {
  %start = stablehlo.constant dense<1.0> : tensor<f32>
  // expected-remark@below {{it is not pooling}}
  %0 = "stablehlo.reduce_window"(%x, %start) <{window_dimensions = array<i64: 2>, window_strides = array<i64: 2>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %max = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %max : tensor<f32>
  }) : (tensor<4xf32>, tensor<f32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
