// RUN: %opt %s --generalize-products | filecheck %s

// CHECK: @main
// CHECK-NEXT: stablehlo.dot_general %arg0, %arg1, contracting_dims = [2] x [0]
func.func @main(%x: tensor<3x1x2xf32>, %w: tensor<2x2xf32>) -> tensor<3x1x2xf32> {
  %0 = stablehlo.broadcast_in_dim %w, dims = [1, 2] : (tensor<2x2xf32>) -> tensor<3x2x2xf32>
  %1 = stablehlo.dot_general %x, %0, batching_dims = [0] x [0], contracting_dims = [2] x [1]
    : (tensor<3x1x2xf32>, tensor<3x2x2xf32>) -> tensor<3x1x2xf32>
  return %1 : tensor<3x1x2xf32>
}
