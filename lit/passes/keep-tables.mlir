// RUN: %opt %s --keep-tables | filecheck %s

// CHECK: %[[TABLE:.*]] = stablehlo.optimization_barrier
// CHECK-NEXT: stablehlo.broadcast_in_dim %[[TABLE]]
func.func @main(%x: tensor<2xf32>) -> tensor<3x2xf32> {
  %0 = stablehlo.cosine %x : tensor<2xf32>
  %1 = stablehlo.broadcast_in_dim %0, dims = [1] : (tensor<2xf32>) -> tensor<3x2xf32>
  return %1 : tensor<3x2xf32>
}
