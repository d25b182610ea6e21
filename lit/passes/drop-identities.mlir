// RUN: %opt %s --drop-identities | filecheck %s

// CHECK: @main
// CHECK-NEXT: return %arg0
func.func @main(%x: tensor<2xf32>, %y: tensor<2xf32>) -> tensor<2xf32> {
  %one = stablehlo.constant dense<1.0> : tensor<2xf32>
  %no = stablehlo.constant dense<false> : tensor<i1>
  %0 = stablehlo.multiply %one, %x : tensor<2xf32>
  %1 = stablehlo.select %no, %y, %0 : tensor<i1>, tensor<2xf32>
  return %1 : tensor<2xf32>
}

// -----

// CHECK: stablehlo.divide
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %one = stablehlo.constant dense<1.0> : tensor<2xf32>
  %0 = stablehlo.divide %one, %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}
