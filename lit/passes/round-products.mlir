// RUN: %opt %s --round-products | filecheck %s

// CHECK: stablehlo.optimization_barrier
// CHECK: %[[ONE:.*]] = stablehlo.reshape
// CHECK-NEXT: %[[PRODUCT:.*]] = stablehlo.multiply %arg0, %arg1
// CHECK-NEXT: %[[ONES:.*]] = stablehlo.broadcast_in_dim %[[ONE]]
// CHECK-NEXT: %[[ROUNDED:.*]] = stablehlo.multiply %[[PRODUCT]], %[[ONES]]
// CHECK-NEXT: stablehlo.add %[[ROUNDED]], %arg0
func.func @main(%x: tensor<2xf32>, %y: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.multiply %x, %y : tensor<2xf32>
  %1 = stablehlo.add %0, %x : tensor<2xf32>
  return %1 : tensor<2xf32>
}
