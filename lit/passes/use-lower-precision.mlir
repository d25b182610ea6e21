// RUN: %opt %s --use-lower-precision | filecheck %s

// CHECK: %[[X:.*]] = stablehlo.convert {{.*}} : (tensor<2x2xf32>) -> tensor<2x2xbf16>
// CHECK-NEXT: %[[Y:.*]] = stablehlo.optimization_barrier %[[X]]
// CHECK-NEXT: stablehlo.dot_general %[[Y]], %arg1
func.func @main(%x: tensor<2x2xf32>, %n: tensor<2x2xbf16>) -> tensor<2x2xf32> {
  %m = stablehlo.optimization_barrier {callmodule.stored = "bfloat16"} %n : tensor<2x2xbf16>
  %w = stablehlo.convert %m : (tensor<2x2xbf16>) -> tensor<2x2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}

// -----

// A product with a stored weight is not itself a stored weight.
// CHECK: stablehlo.dot_general
// CHECK-NEXT: %[[Y:.*]] = stablehlo.optimization_barrier
// CHECK-NEXT: stablehlo.dot_general %arg0, %[[Y]]
func.func @main(%x: tensor<2x2xf32>, %n: tensor<2x2xbf16>) -> tensor<2x2xf32> {
  %m = stablehlo.optimization_barrier {callmodule.stored = "bfloat16"} %n : tensor<2x2xbf16>
  %w = stablehlo.convert %m : (tensor<2x2xbf16>) -> tensor<2x2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  // expected-remark@below {{not stored in a lower precision}}
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %1 : tensor<2x2xf32>
}
