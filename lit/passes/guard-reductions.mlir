// RUN: %opt %s --guard-reductions | filecheck %s

// CHECK: %[[ZERO:.*]] = stablehlo.constant dense<0.0
// CHECK-NEXT: %[[SUM:.*]] = stablehlo.reduce(%arg0 init: %[[ZERO]])
// CHECK-NEXT: %[[START:.*]] = stablehlo.broadcast_in_dim %arg1
// CHECK-NEXT: stablehlo.add %[[START]], %[[SUM]]
func.func @main(%x: tensor<1x128xf32>, %start: tensor<f32>) -> tensor<1xf32> {
  %0 = stablehlo.reduce(%x init: %start) applies stablehlo.add across dimensions = [1]
    : (tensor<1x128xf32>, tensor<f32>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}

// -----

// CHECK: %[[BOTH:.*]]:2 = stablehlo.reduce(%arg0 init: %arg1), (%arg0 init: %arg1)
// CHECK: stablehlo.optimization_barrier %[[BOTH]]#0, %[[BOTH]]#1
// CHECK: applies stablehlo.maximum
func.func @main(%x: tensor<128xf32>, %start: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.reduce(%x init: %start) across dimensions = [0] : (tensor<128xf32>, tensor<f32>) -> tensor<f32>
    reducer(%a: tensor<f32>, %b: tensor<f32>) {
      %difference = stablehlo.subtract %a, %b : tensor<f32>
      stablehlo.return %difference : tensor<f32>
    }
  // expected-remark@below {{it gives the same in blocks}}
  %1 = stablehlo.reduce(%x init: %0) applies stablehlo.maximum across dimensions = [0]
    : (tensor<128xf32>, tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}
