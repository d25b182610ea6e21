// RUN: %opt %s --drop-assertions='functions=unchecked' | filecheck %s

// CHECK: @main
// CHECK: @shape_assertion
// CHECK: @unchecked
// CHECK-NEXT: return
func.func @main(%ok: tensor<i1>) {
  stablehlo.custom_call @shape_assertion(%ok) {error_message = "kept", has_side_effect = true} : (tensor<i1>) -> ()
  return
}
func.func private @unchecked(%ok: tensor<i1>) {
  stablehlo.custom_call @shape_assertion(%ok) {error_message = "gone", has_side_effect = true} : (tensor<i1>) -> ()
  return
}
