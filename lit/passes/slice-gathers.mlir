// RUN: %opt %s --slice-gathers | filecheck %s

// A start past the end is clamped, as the gather does.
// CHECK: %[[ROW:.*]] = stablehlo.slice %arg0 [1:2, 0:2]
// CHECK-NEXT: stablehlo.reshape %[[ROW]]
func.func @main(%x: tensor<2x2xf32>) -> tensor<2xf32> {
  %at = stablehlo.constant dense<5> : tensor<1xi32>
  %0 = "stablehlo.gather"(%x, %at) {slice_sizes = array<i64: 1, 2>,
      dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [0], start_index_map = [0]>}
      : (tensor<2x2xf32>, tensor<1xi32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// -----

// CHECK: stablehlo.dynamic_slice %arg0
func.func @main(%x: tensor<2x2xf32>, %at: tensor<1xi32>) -> tensor<2xf32> {
  %0 = "stablehlo.gather"(%x, %at) {slice_sizes = array<i64: 1, 2>,
      dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [0], start_index_map = [0]>}
      : (tensor<2x2xf32>, tensor<1xi32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
