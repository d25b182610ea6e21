// RUN: %opt %s --recompose-erfc | filecheck %s
// RUN: sed 's/1.050000e+01/1.000000e+00/' %s | %opt - --recompose-erfc | filecheck %s --check-prefix=CHANGED

// CHECK: @main
// CHECK-NEXT: chlo.erfc %arg0
// CHANGED-NOT: chlo.erfc
func.func @main(%arg0: tensor<2xf32>) -> tensor<2xf32> {
  %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
  %cst_0 = stablehlo.constant dense<-29.7377338> : tensor<f32>
  %cst_1 = stablehlo.constant dense<71.7574615> : tensor<f32>
  %cst_2 = stablehlo.constant dense<-61.3700523> : tensor<f32>
  %cst_3 = stablehlo.constant dense<17.3069077> : tensor<f32>
  %cst_4 = stablehlo.constant dense<-0.709048152> : tensor<f32>
  %cst_5 = stablehlo.constant dense<3.21784306> : tensor<f32>
  %cst_6 = stablehlo.constant dense<1.94741154> : tensor<f32>
  %cst_7 = stablehlo.constant dense<1.12936091> : tensor<f32>
  %cst_8 = stablehlo.constant dense<0.564175904> : tensor<f32>
  %cst_9 = stablehlo.constant dense<2.000000e+00> : tensor<f32>
  %cst_10 = stablehlo.constant dense<0.166673735> : tensor<f32>
  %cst_11 = stablehlo.constant dense<0.50005281> : tensor<f32>
  %cst_12 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
  %cst_13 = stablehlo.constant dense<4.915200e+04> : tensor<f32>
  %cst_14 = stablehlo.constant dense<1.050000e+01> : tensor<f32>
  %0 = stablehlo.abs %arg0 : tensor<2xf32>
  %1 = stablehlo.broadcast_in_dim %cst_14, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %2 = stablehlo.minimum %0, %1 : tensor<2xf32>
  %3 = stablehlo.broadcast_in_dim %cst_13, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %4 = stablehlo.add %2, %3 : tensor<2xf32>
  %5 = stablehlo.subtract %4, %3 : tensor<2xf32>
  %6 = stablehlo.subtract %2, %5 : tensor<2xf32>
  %7 = stablehlo.multiply %5, %5 : tensor<2xf32>
  %8 = stablehlo.add %2, %5 : tensor<2xf32>
  %9 = stablehlo.multiply %6, %8 : tensor<2xf32>
  %10 = stablehlo.negate %7 : tensor<2xf32>
  %11 = stablehlo.exponential %10 : tensor<2xf32>
  %12 = stablehlo.negate %9 : tensor<2xf32>
  %13 = stablehlo.broadcast_in_dim %cst_10, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %14 = stablehlo.broadcast_in_dim %cst_11, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %15 = stablehlo.multiply %13, %12 : tensor<2xf32>
  %16 = stablehlo.add %15, %14 : tensor<2xf32>
  %17 = stablehlo.broadcast_in_dim %cst_12, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %18 = stablehlo.multiply %16, %12 : tensor<2xf32>
  %19 = stablehlo.add %18, %17 : tensor<2xf32>
  %20 = stablehlo.multiply %12, %19 : tensor<2xf32>
  %21 = stablehlo.broadcast_in_dim %cst_9, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %22 = stablehlo.add %2, %21 : tensor<2xf32>
  %23 = stablehlo.divide %17, %22 : tensor<2xf32>
  %24 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %25 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %26 = stablehlo.multiply %24, %23 : tensor<2xf32>
  %27 = stablehlo.add %26, %25 : tensor<2xf32>
  %28 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %29 = stablehlo.multiply %27, %23 : tensor<2xf32>
  %30 = stablehlo.add %29, %28 : tensor<2xf32>
  %31 = stablehlo.broadcast_in_dim %cst_3, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %32 = stablehlo.multiply %30, %23 : tensor<2xf32>
  %33 = stablehlo.add %32, %31 : tensor<2xf32>
  %34 = stablehlo.broadcast_in_dim %cst_4, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %35 = stablehlo.multiply %33, %23 : tensor<2xf32>
  %36 = stablehlo.add %35, %34 : tensor<2xf32>
  %37 = stablehlo.broadcast_in_dim %cst_5, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %38 = stablehlo.multiply %36, %23 : tensor<2xf32>
  %39 = stablehlo.add %38, %37 : tensor<2xf32>
  %40 = stablehlo.broadcast_in_dim %cst_6, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %41 = stablehlo.multiply %39, %23 : tensor<2xf32>
  %42 = stablehlo.add %41, %40 : tensor<2xf32>
  %43 = stablehlo.broadcast_in_dim %cst_7, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %44 = stablehlo.multiply %42, %23 : tensor<2xf32>
  %45 = stablehlo.add %44, %43 : tensor<2xf32>
  %46 = stablehlo.broadcast_in_dim %cst_8, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %47 = stablehlo.multiply %45, %23 : tensor<2xf32>
  %48 = stablehlo.add %47, %46 : tensor<2xf32>
  %49 = stablehlo.multiply %23, %48 : tensor<2xf32>
  %50 = stablehlo.multiply %49, %20 : tensor<2xf32>
  %51 = stablehlo.add %49, %50 : tensor<2xf32>
  %52 = stablehlo.multiply %11, %51 : tensor<2xf32>
  %53 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %54 = stablehlo.compare LT, %arg0, %53, FLOAT : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xi1>
  %55 = stablehlo.subtract %21, %52 : tensor<2xf32>
  %56 = stablehlo.select %54, %55, %52 : tensor<2xi1>, tensor<2xf32>
  return %56 : tensor<2xf32>
}
