// RUN: %opt %s --widen-products | filecheck %s

// CHECK: %[[W:.*]] = stablehlo.convert {{.*}} -> tensor<128x2xf32>
// CHECK: %[[SUMS:.*]] = stablehlo.dot_general %{{.*}}, %[[W]]
// CHECK-NEXT: stablehlo.convert %[[SUMS]] : (tensor<1x2xf32>) -> tensor<1x2xbf16>
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xbf16>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xbf16>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xbf16>, tensor<128x1xbf16>) -> tensor<128x2xbf16>
  %0 = stablehlo.convert %x : (tensor<1x128xf32>) -> tensor<1x128xbf16>
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (tensor<1x128xbf16>, tensor<128x2xbf16>) -> tensor<1x2xbf16>
  %2 = stablehlo.convert %1 : (tensor<1x2xbf16>) -> tensor<1x2xf32>
  return %2 : tensor<1x2xf32>
}

// -----

// CHECK: @main
// CHECK-NOT: stablehlo.convert
// expected-remark@below {{no product has a narrow weight}}
func.func @main(%x: tensor<2x2xbf16>) -> tensor<2x2xbf16> {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<2x2xbf16>, tensor<2x2xbf16>) -> tensor<2x2xbf16>
  return %0 : tensor<2x2xbf16>
}
