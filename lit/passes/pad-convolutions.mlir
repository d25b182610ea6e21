// RUN: %opt %s --pad-convolutions | filecheck %s
// RUN: not callmodule opt %s --pad-convolutions=fast=1 2>&1 | filecheck %s --check-prefix=USAGE
// USAGE: --pad-convolutions has no option 'fast'

// CHECK: stablehlo.pad %arg0, {{.*}} low = [0, 1, 0], high = [0, 1, 0]
// CHECK-NEXT: %[[X:.*]] = stablehlo.optimization_barrier
// CHECK-NEXT: stablehlo.convolution(%[[X]], %0) {{.*}} window = {}
func.func @main(%x: tensor<1x2x1xf32>, %w: tensor<3x1x1xf32>) -> tensor<1x2x1xf32> {
  %k = stablehlo.optimization_barrier {callmodule.stored = "finite"} %w : tensor<3x1x1xf32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x1xf32>, tensor<3x1x1xf32>) -> tensor<1x2x1xf32>
  return %0 : tensor<1x2x1xf32>
}

// -----

// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<1x3x1xf32>, %k: tensor<3x1x1xf32>) -> tensor<1x3x1xf32> {
  // expected-remark@below {{no smaller than the kernel}}
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x3x1xf32>, tensor<3x1x1xf32>) -> tensor<1x3x1xf32>
  return %0 : tensor<1x3x1xf32>
}

// -----

// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<1x2x1xf32>, %k: tensor<3x1x1xf32>) -> tensor<1x2x1xf32> {
  // expected-remark@below {{not known to be finite}}
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x2x1xf32>, tensor<3x1x1xf32>) -> tensor<1x2x1xf32>
  return %0 : tensor<1x2x1xf32>
}
