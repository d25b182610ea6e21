// RUN: %opt %s --fold-scales | filecheck %s

// CHECK: %[[W:.*]] = stablehlo.multiply {{.*}} : tensor<128x2xf32>
// CHECK-NEXT: %[[Y:.*]] = stablehlo.dot_general %arg0, %[[W]]
// CHECK-NEXT: return %[[Y]]
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  %s = stablehlo.constant dense<[[3.0, 4.0]]> : tensor<1x2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x128xf32>, tensor<128x2xf32>) -> tensor<1x2xf32>
  %1 = stablehlo.multiply %0, %s : tensor<1x2xf32>
  return %1 : tensor<1x2xf32>
}

// -----

// CHECK: %[[Y:.*]] = stablehlo.dot_general
// CHECK-NEXT: stablehlo.divide %[[Y]]
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  %s = stablehlo.constant dense<[[3.0, 0.0]]> : tensor<1x2xf32>
  // expected-remark@below {{not known to be finite}}
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x128xf32>, tensor<128x2xf32>) -> tensor<1x2xf32>
  %1 = stablehlo.divide %0, %s : tensor<1x2xf32>
  return %1 : tensor<1x2xf32>
}

// -----

// CHECK: %[[Y:.*]] = stablehlo.dot_general
// CHECK-NEXT: stablehlo.add %[[Y]]
func.func @main(%x: tensor<1x128xf32>) -> tensor<1x2xf32> {
  %a = stablehlo.constant dense<1.0> : tensor<128x1xf32>
  %b = stablehlo.constant dense<2.0> : tensor<128x1xf32>
  %w = stablehlo.concatenate %a, %b, dim = 1 : (tensor<128x1xf32>, tensor<128x1xf32>) -> tensor<128x2xf32>
  %s = stablehlo.constant dense<[[3.0, 4.0]]> : tensor<1x2xf32>
  // expected-remark@below {{no constant scale follows it}}
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x128xf32>, tensor<128x2xf32>) -> tensor<1x2xf32>
  %1 = stablehlo.add %0, %s : tensor<1x2xf32>
  return %1 : tensor<1x2xf32>
}
