// RUN: %opt %s --skip-results=results=0 | filecheck %s

// CHECK: -> (tensor<i1>, tensor<2xf32>)
// CHECK-NOT: stablehlo.exponential
// CHECK: %[[NEGATED:.*]] = stablehlo.negate
// CHECK-NEXT: %[[FALSE:.*]] = stablehlo.constant dense<false>
// CHECK-NEXT: return %[[FALSE]], %[[NEGATED]]
func.func @main(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = stablehlo.exponential %x : tensor<2xf32>
  %1 = stablehlo.negate %x : tensor<2xf32>
  return %0, %1 : tensor<2xf32>, tensor<2xf32>
}
