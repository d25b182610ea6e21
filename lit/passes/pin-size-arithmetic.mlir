// RUN: %opt %s --pin-size-arithmetic | filecheck %s

// CHECK: %[[DAYS:.*]] = stablehlo.optimization_barrier
// CHECK-NEXT: %[[SEVEN:.*]] = stablehlo.optimization_barrier
// CHECK-NEXT: stablehlo.divide %[[DAYS]], %[[SEVEN]]
func.func @main(%x: tensor<?xf32>) -> tensor<f32> {
  %n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %days = stablehlo.convert %n : (tensor<i32>) -> tensor<f32>
  %seven = stablehlo.constant dense<7.0> : tensor<f32>
  %weeks = stablehlo.divide %days, %seven : tensor<f32>
  return %weeks : tensor<f32>
}

// -----

// CHECK: @main
// CHECK-NOT: optimization_barrier
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %days = stablehlo.convert %n : (tensor<i32>) -> tensor<f32>
  %seven = stablehlo.constant dense<7.0> : tensor<f32>
  // expected-remark@below {{it decides a shape}}
  %weeks = stablehlo.divide %days, %seven : tensor<f32>
  %count = stablehlo.convert %weeks : (tensor<f32>) -> tensor<i32>
  %shape = stablehlo.reshape %count : (tensor<i32>) -> tensor<1xi32>
  %0 = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}
