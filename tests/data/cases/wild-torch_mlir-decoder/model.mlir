module {
  func.func @main(%arg0: tensor<?x?x8xf32>, %arg1: tensor<?x?x8xf32>) -> (tensor<?x?x8xf32>, tensor<?x?x8xf32>) {
    %cst = stablehlo.constant dense_resource<torch_tensor_8_torch.float32> : tensor<8xf32>
    %cst_0 = stablehlo.constant dense_resource<torch_tensor_8_8_torch.float32> : tensor<8x8xf32>
    %c8_i64 = arith.constant 8 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %cst_1 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_3 = arith.constant dense<1> : tensor<1xi64>
    %0 = shape.const_shape [8] : tensor<1xindex>
    %c8 = arith.constant 8 : index
    %dim = tensor.dim %arg0, %c1 : tensor<?x?x8xf32>
    %1 = arith.index_cast %dim : index to i64
    %dim_4 = tensor.dim %arg1, %c0 : tensor<?x?x8xf32>
    %2 = arith.index_cast %dim_4 : index to i64
    %dim_5 = tensor.dim %arg1, %c1 : tensor<?x?x8xf32>
    %3 = arith.index_cast %dim_5 : index to i64
    %4 = stablehlo.concatenate %arg1, %arg0, dim = 1 : (tensor<?x?x8xf32>, tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %5 = arith.addi %1, %3 : i64
    %6 = arith.muli %2, %1 : i64
    %from_elements = tensor.from_elements %6, %c8_i64 : tensor<2xi64>
    %7 = stablehlo.dynamic_reshape %arg0, %from_elements : (tensor<?x?x8xf32>, tensor<2xi64>) -> tensor<?x8xf32>
    %8 = stablehlo.transpose %cst_0, dims = [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %9 = stablehlo.dot_general %7, %8, contracting_dims = [1] x [0] : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
    %10 = stablehlo.convert %cst_3 : (tensor<1xi64>) -> tensor<1xf32>
    %11 = stablehlo.reshape %10 : (tensor<1xf32>) -> tensor<f32>
    %12 = shape.shape_of %9 : tensor<?x8xf32> -> tensor<2xindex>
    %13 = stablehlo.dynamic_broadcast_in_dim %9, %12, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %14 = stablehlo.dynamic_broadcast_in_dim %11, %12, dims = [] : (tensor<f32>, tensor<2xindex>) -> tensor<?x8xf32>
    %15 = stablehlo.multiply %13, %14 : tensor<?x8xf32>
    %16 = stablehlo.broadcast_in_dim %11, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %17 = stablehlo.multiply %16, %cst : tensor<8xf32>
    %18 = shape.shape_of %15 : tensor<?x8xf32> -> tensor<2xindex>
    %19 = shape.broadcast %18, %0 : tensor<2xindex>, tensor<1xindex> -> tensor<2xindex>
    %20 = stablehlo.dynamic_broadcast_in_dim %15, %19, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %21 = stablehlo.dynamic_broadcast_in_dim %17, %19, dims = [1] : (tensor<8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %22 = stablehlo.add %20, %21 : tensor<?x8xf32>
    %from_elements_6 = tensor.from_elements %2, %1, %c8_i64 : tensor<3xi64>
    %23 = stablehlo.dynamic_reshape %22, %from_elements_6 : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %24 = stablehlo.transpose %4, dims = [0, 2, 1] : (tensor<?x?x8xf32>) -> tensor<?x8x?xf32>
    %from_elements_7 = tensor.from_elements %dim_4, %dim, %c8 : tensor<3xindex>
    %25 = stablehlo.dynamic_broadcast_in_dim %23, %from_elements_7, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %26 = stablehlo.dynamic_reshape %25, %from_elements_6 : (tensor<?x?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %27 = arith.index_cast %5 : i64 to index
    %from_elements_8 = tensor.from_elements %dim_4, %c8, %27 : tensor<3xindex>
    %28 = stablehlo.dynamic_broadcast_in_dim %24, %from_elements_8, dims = [0, 1, 2] : (tensor<?x8x?xf32>, tensor<3xindex>) -> tensor<?x8x?xf32>
    %from_elements_9 = tensor.from_elements %2, %c8_i64, %5 : tensor<3xi64>
    %29 = stablehlo.dynamic_reshape %28, %from_elements_9 : (tensor<?x8x?xf32>, tensor<3xi64>) -> tensor<?x8x?xf32>
    %dim_10 = tensor.dim %29, %c0 : tensor<?x8x?xf32>
    %dim_11 = tensor.dim %29, %c2 : tensor<?x8x?xf32>
    %from_elements_12 = tensor.from_elements %dim_10, %c8, %dim_11 : tensor<3xindex>
    %30 = stablehlo.dynamic_broadcast_in_dim %29, %from_elements_12, dims = [0, 1, 2] : (tensor<?x8x?xf32>, tensor<3xindex>) -> tensor<?x8x?xf32>
    %31 = stablehlo.dot_general %26, %30, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (tensor<?x?x8xf32>, tensor<?x8x?xf32>) -> tensor<?x?x?xf32>
    %from_elements_13 = tensor.from_elements %2, %1, %5 : tensor<3xi64>
    %32 = stablehlo.dynamic_reshape %31, %from_elements_13 : (tensor<?x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    %dim_14 = tensor.dim %32, %c0 : tensor<?x?x?xf32>
    %dim_15 = tensor.dim %32, %c1 : tensor<?x?x?xf32>
    %33 = stablehlo.reduce(%32 init: %cst_1) applies stablehlo.maximum across dimensions = [2] : (tensor<?x?x?xf32>, tensor<f32>) -> tensor<?x?xf32>
    %from_elements_16 = tensor.from_elements %dim_14, %dim_15, %c1 : tensor<3xindex>
    %34 = stablehlo.dynamic_reshape %33, %from_elements_16 : (tensor<?x?xf32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %35 = shape.shape_of %32 : tensor<?x?x?xf32> -> tensor<3xindex>
    %36 = shape.shape_of %34 : tensor<?x?x1xf32> -> tensor<3xindex>
    %37 = shape.cstr_broadcastable %35, %36 : tensor<3xindex>, tensor<3xindex>
    %38 = shape.assuming %37 -> (tensor<?x?x?xf32>) {
      %53 = shape.broadcast %35, %36 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %54 = stablehlo.dynamic_broadcast_in_dim %32, %53, dims = [0, 1, 2] : (tensor<?x?x?xf32>, tensor<3xindex>) -> tensor<?x?x?xf32>
      %55 = stablehlo.dynamic_broadcast_in_dim %34, %53, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x?xf32>
      %56 = stablehlo.subtract %54, %55 : tensor<?x?x?xf32>
      shape.assuming_yield %56 : tensor<?x?x?xf32>
    }
    %39 = stablehlo.exponential %38 : tensor<?x?x?xf32>
    %40 = stablehlo.reduce(%39 init: %cst_2) applies stablehlo.add across dimensions = [2] : (tensor<?x?x?xf32>, tensor<f32>) -> tensor<?x?xf32>
    %dim_17 = tensor.dim %39, %c0 : tensor<?x?x?xf32>
    %dim_18 = tensor.dim %39, %c1 : tensor<?x?x?xf32>
    %from_elements_19 = tensor.from_elements %dim_17, %dim_18, %c1 : tensor<3xindex>
    %41 = stablehlo.dynamic_reshape %40, %from_elements_19 : (tensor<?x?xf32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %42 = shape.shape_of %39 : tensor<?x?x?xf32> -> tensor<3xindex>
    %43 = shape.shape_of %41 : tensor<?x?x1xf32> -> tensor<3xindex>
    %44 = shape.cstr_broadcastable %42, %43 : tensor<3xindex>, tensor<3xindex>
    %45 = shape.assuming %44 -> (tensor<?x?x?xf32>) {
      %53 = shape.broadcast %42, %43 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %54 = stablehlo.dynamic_broadcast_in_dim %39, %53, dims = [0, 1, 2] : (tensor<?x?x?xf32>, tensor<3xindex>) -> tensor<?x?x?xf32>
      %55 = stablehlo.dynamic_broadcast_in_dim %41, %53, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x?xf32>
      %56 = stablehlo.divide %54, %55 : tensor<?x?x?xf32>
      shape.assuming_yield %56 : tensor<?x?x?xf32>
    }
    %from_elements_20 = tensor.from_elements %dim_4, %dim, %27 : tensor<3xindex>
    %46 = stablehlo.dynamic_broadcast_in_dim %45, %from_elements_20, dims = [0, 1, 2] : (tensor<?x?x?xf32>, tensor<3xindex>) -> tensor<?x?x?xf32>
    %47 = stablehlo.dynamic_reshape %46, %from_elements_13 : (tensor<?x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    %from_elements_21 = tensor.from_elements %dim_4, %27, %c8 : tensor<3xindex>
    %48 = stablehlo.dynamic_broadcast_in_dim %4, %from_elements_21, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %from_elements_22 = tensor.from_elements %2, %5, %c8_i64 : tensor<3xi64>
    %49 = stablehlo.dynamic_reshape %48, %from_elements_22 : (tensor<?x?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %dim_23 = tensor.dim %49, %c0 : tensor<?x?x8xf32>
    %dim_24 = tensor.dim %49, %c1 : tensor<?x?x8xf32>
    %from_elements_25 = tensor.from_elements %dim_23, %dim_24, %c8 : tensor<3xindex>
    %50 = stablehlo.dynamic_broadcast_in_dim %49, %from_elements_25, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %51 = stablehlo.dot_general %47, %50, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (tensor<?x?x?xf32>, tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %52 = stablehlo.dynamic_reshape %51, %from_elements_6 : (tensor<?x?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    return %52, %4 : tensor<?x?x8xf32>, tensor<?x?x8xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_8_torch.float32: "0x040000005633493EE9D08FBE8515183D337AA83E760C4ABEA508A13EBD50BE3DC0B57E3E",
      torch_tensor_8_8_torch.float32: "0x0400000019BC443E761BCFBD498953BDA16B75BDDFF20FBB4BC408BED9B6A93DA3445A3C1C7E653E9F8E92BDA038113DC5AC06BE679897BE5481123E8A4D393D98FD10BE6BD0F4BD975CBD3DE8EC82BD63956C3E570EA43C5AC1083E28BD1D3E09AAB1BD34A41C3E8794853E8E48853C61B28D3D6B7A523CEEA97A3EDDD918BEE77240BE78C21D3E2F8B9DBE65BDB93B947F26BE2AF56E3E3C89A8BE0D845B3EBB17B33E8982923DB0F8C0BCB52FB23ED3B71ABE7117E8BCDD891EBEB4E747BDC45E9D3DE36A413D94C288BD90FDB4BE894D943CB6962BBC0FDB593DC4B48A3ED7F3AF3E8BCA56BE0799B4BC310F11BEEFD5A6BE6AB883BED0E5A93E3617533E2F78423E"
    }
  }
#-}
