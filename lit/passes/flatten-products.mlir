// RUN: %opt %s --flatten-products | filecheck %s

// CHECK: %[[X:.*]] = stablehlo.reshape %arg0 : (tensor<1x2x2xf32>) -> tensor<2x2xf32>
// CHECK-NEXT: %[[Y:.*]] = stablehlo.dot_general %[[X]], %arg1, contracting_dims = [1] x [0]
// CHECK-NEXT: stablehlo.reshape %[[Y]]
func.func @main(%x: tensor<1x2x2xf32>, %w: tensor<2x2xf32>) -> tensor<1x2x2xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [2] x [0]
    : (tensor<1x2x2xf32>, tensor<2x2xf32>) -> tensor<1x2x2xf32>
  return %0 : tensor<1x2x2xf32>
}

// -----

// CHECK: stablehlo.dot_general %arg0, %arg1
func.func @main(%x: tensor<2xf32>, %w: tensor<2x2xf32>) -> tensor<2xf32> {
  // expected-remark@below {{it is flat}}
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<2xf32>, tensor<2x2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
