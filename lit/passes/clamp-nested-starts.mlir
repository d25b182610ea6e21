// RUN: %opt %s --clamp-nested-starts | filecheck %s

// CHECK: %[[I:.*]] = stablehlo.clamp {{.*}}, %arg1,
// CHECK-NEXT: %[[WIDE:.*]] = stablehlo.dynamic_slice %arg0, %[[I]],
// CHECK: %[[J:.*]] = stablehlo.clamp {{.*}}, %arg1,
// CHECK-NEXT: stablehlo.dynamic_slice %[[WIDE]], %[[J]],
func.func @main(%x: tensor<4xf32>, %i: tensor<i32>) -> tensor<1xf32> {
  %0 = stablehlo.dynamic_slice %x, %i, sizes = [2] : (tensor<4xf32>, tensor<i32>) -> tensor<2xf32>
  %1 = stablehlo.dynamic_slice %0, %i, sizes = [1] : (tensor<2xf32>, tensor<i32>) -> tensor<1xf32>
  return %1 : tensor<1xf32>
}

// -----

// CHECK-NOT: stablehlo.clamp
// CHECK: stablehlo.dynamic_slice %arg0, %arg1,
func.func @main(%x: tensor<4xf32>, %i: tensor<i32>) -> tensor<2xf32> {
  %0 = stablehlo.dynamic_slice %x, %i, sizes = [2] : (tensor<4xf32>, tensor<i32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
