// RUN: %opt %s --shorten-gelu | filecheck %s

// CHECK: %[[ERF:.*]] = chlo.erf %
// CHECK: %[[REST:.*]] = stablehlo.subtract %{{.*}}, %[[ERF]]
// CHECK: stablehlo.multiply %{{.*}}, %[[REST]]
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %half = stablehlo.constant dense<0.5> : tensor<2xf32>
  %root = stablehlo.constant dense<0.707106769> : tensor<2xf32>
  %0 = stablehlo.multiply %half, %x : tensor<2xf32>
  %1 = stablehlo.negate %x : tensor<2xf32>
  %2 = stablehlo.multiply %1, %root : tensor<2xf32>
  %3 = chlo.erfc %2 : tensor<2xf32> -> tensor<2xf32>
  %4 = stablehlo.multiply %0, %3 : tensor<2xf32>
  return %4 : tensor<2xf32>
}

// -----

// CHECK: @main
// CHECK-NOT: chlo.erf %
// CHECK: return
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %half = stablehlo.constant dense<0.25> : tensor<2xf32>
  %root = stablehlo.constant dense<0.707106769> : tensor<2xf32>
  %0 = stablehlo.multiply %half, %x : tensor<2xf32>
  %1 = stablehlo.negate %x : tensor<2xf32>
  %2 = stablehlo.multiply %1, %root : tensor<2xf32>
  %3 = chlo.erfc %2 : tensor<2xf32> -> tensor<2xf32>
  %4 = stablehlo.multiply %0, %3 : tensor<2xf32>
  return %4 : tensor<2xf32>
}
