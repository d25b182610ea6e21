// RUN: %opt %s --pack-weights='arguments=1 double-rows' | filecheck %s

// CHECK: %arg1: tensor<256x256xf32> {mhlo.frontend_attributes = {is_constant = "true"}}
// CHECK: stablehlo.dot_general {{.*}} -> tensor<2x256xf32>
func.func @main(%x: tensor<256xf32>, %w: tensor<256x256xf32>) -> tensor<256xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<256xf32>, tensor<256x256xf32>) -> tensor<256xf32>
  return %0 : tensor<256xf32>
}

// -----

// CHECK: @main(%arg0: tensor<2xf32>, %arg1: tensor<2xf32>)
func.func @main(%x: tensor<2xf32>, %w: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.add %x, %w : tensor<2xf32>
  return %0 : tensor<2xf32>
}
