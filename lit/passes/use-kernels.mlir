// RUN: %opt %s --use-kernels | filecheck %s

// CHECK: @main
// CHECK-NEXT: %[[Y:.*]] = stablehlo.custom_call @callmodule.product(%arg0, %arg1, %arg2)
// CHECK-NEXT: return %[[Y]]
func.func @main(%x: tensor<2x4xf32>, %w: tensor<8x4xf32>, %b: tensor<8xf32>) -> tensor<2x8xf32> {
  %0 = stablehlo.transpose %w, dims = [1, 0] : (tensor<8x4xf32>) -> tensor<4x8xf32>
  // expected-remark@below {{it runs on our product kernel}}
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (tensor<2x4xf32>, tensor<4x8xf32>) -> tensor<2x8xf32>
  %2 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<8xf32>) -> tensor<2x8xf32>
  %3 = stablehlo.add %1, %2 : tensor<2x8xf32>
  %4 = stablehlo.tanh %3 : tensor<2x8xf32>
  return %4 : tensor<2x8xf32>
}

// -----

// CHECK: stablehlo.dot_general
func.func @main(%x: tensor<8x8xf64>) -> tensor<8x8xf64> {
  // expected-remark@below {{it stays with XLA: it is not in plain float32}}
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<8x8xf64>, tensor<8x8xf64>) -> tensor<8x8xf64>
  return %0 : tensor<8x8xf64>
}
