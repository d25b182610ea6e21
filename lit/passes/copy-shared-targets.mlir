// RUN: %opt %s --copy-shared-targets | filecheck %s

// CHECK: %[[BACK:.*]] = stablehlo.reverse
// CHECK-NEXT: %[[COPY:.*]] = stablehlo.reverse %[[BACK]]
// CHECK-NEXT: stablehlo.dynamic_update_slice %[[COPY]],
func.func @main(%x: tensor<1x2xf32>, %i: tensor<i32>) -> tensor<2xf32> {
  %0 = stablehlo.reshape %x : (tensor<1x2xf32>) -> tensor<2xf32>
  %1 = stablehlo.slice %x [0:1, 0:1] : (tensor<1x2xf32>) -> tensor<1x1xf32>
  %2 = stablehlo.reshape %1 : (tensor<1x1xf32>) -> tensor<1xf32>
  %3 = stablehlo.dynamic_update_slice %0, %2, %i : (tensor<2xf32>, tensor<1xf32>, tensor<i32>) -> tensor<2xf32>
  return %3 : tensor<2xf32>
}

// -----

// A cache is still updated in place.
// CHECK: stablehlo.reshape
// CHECK-NEXT: stablehlo.dynamic_update_slice
func.func @main(%cache: tensor<1x2xf32>, %new: tensor<1xf32>, %i: tensor<i32>) -> tensor<2xf32> {
  %0 = stablehlo.reshape %cache : (tensor<1x2xf32>) -> tensor<2xf32>
  // expected-remark@below {{no view of an array that is read elsewhere}}
  %1 = stablehlo.dynamic_update_slice %0, %new, %i : (tensor<2xf32>, tensor<1xf32>, tensor<i32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}
