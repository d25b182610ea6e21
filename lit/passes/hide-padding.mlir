// RUN: %opt %s --hide-padding=strict=true | filecheck %s

// CHECK: stablehlo.get_dimension_size
// CHECK: stablehlo.minimum
// CHECK: stablehlo.dynamic_slice {{.*}} : (tensor<2xf32>, tensor<i32>)
func.func @main(%x: tensor<2xf32>, %n: tensor<i32>, %i: tensor<i32>) -> tensor<1xf32> {
  %0 = stablehlo.set_dimension_size %x, %n, dim = 0 : (tensor<2xf32>, tensor<i32>) -> tensor<?xf32, #stablehlo.bounds<2>>
  %1 = stablehlo.dynamic_slice %0, %i, sizes = [1] : (tensor<?xf32, #stablehlo.bounds<2>>, tensor<i32>) -> tensor<1xf32>
  return %1 : tensor<1xf32>
}

// -----

func.func @main(%x: tensor<?x2x2xf32, #stablehlo.bounds<4, ?, ?>>) -> tensor<?x2x2xf32, #stablehlo.bounds<4, ?, ?>> {
  // expected-error@below {{cannot work on a bounded size}}
  %0 = stablehlo.cholesky %x : tensor<?x2x2xf32, #stablehlo.bounds<4, ?, ?>>
  return %0 : tensor<?x2x2xf32, #stablehlo.bounds<4, ?, ?>>
}
