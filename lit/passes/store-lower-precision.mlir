// RUN: %opt %s --store-lower-precision=precision=bfloat16 | filecheck %s

// CHECK: %[[W:.*]] = stablehlo.optimization_barrier {callmodule.stored = "bfloat16"} {{.*}}tensor<128x2xbf16>
// CHECK-NEXT: %[[WIDE:.*]] = stablehlo.convert %[[W]]
// CHECK-NEXT: stablehlo.dot_general %arg0, %[[WIDE]]
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x128xf32>, tensor<128x2xf32>) -> tensor<1x2xf32>
  return %0 : tensor<1x2xf32>
}

// -----

// CHECK: @main
// CHECK-NOT: callmodule.stored
func.func @main(%x: tensor<128x2xf32>) -> tensor<f32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  // expected-remark@below {{one weight matrix}}
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0, 1] x [0, 1] : (tensor<128x2xf32>, tensor<128x2xf32>) -> tensor<f32>
  return %0 : tensor<f32>
}
