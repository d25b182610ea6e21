// RUN: %opt %s --store-lower-precision=precision=bfloat16 | filecheck %s

// CHECK: {callmodule.stored = "panels"} {{.*}} : tensor<1x128x16xbf16>
// CHECK: %[[RESTORED:.*]]:2 = stablehlo.optimization_barrier {{.*}}callmodule.stored = "restored"
// CHECK-NEXT: %[[W:.*]] = stablehlo.transpose %[[RESTORED]]#0
// CHECK-NEXT: stablehlo.dot_general %arg0, %[[W]]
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
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  // expected-remark@below {{a high precision}}
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<1x128xf32>, tensor<128x2xf32>) -> tensor<1x2xf32>
  return %0 : tensor<1x2xf32>
}
