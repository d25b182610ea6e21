module {
  func.func @main(%arg0: tensor<?x?xi64>, %arg1: tensor<?x?xi64>) -> tensor<?x8xf32> {
    %c = stablehlo.constant dense<0> : tensor<i64>
    %c_0 = stablehlo.constant dense<1> : tensor<i64>
    %cst = stablehlo.constant dense_resource<torch_tensor_8_torch.float32_4> : tensor<8xf32>
    %cst_1 = stablehlo.constant dense_resource<torch_tensor_8_torch.float32_3> : tensor<8xf32>
    %cst_2 = stablehlo.constant dense_resource<torch_tensor_8_torch.float32_2> : tensor<8xf32>
    %cst_3 = stablehlo.constant dense_resource<torch_tensor_8_8_torch.float32_3> : tensor<8x8xf32>
    %cst_4 = stablehlo.constant dense_resource<torch_tensor_8_torch.float32_1> : tensor<8xf32>
    %cst_5 = stablehlo.constant dense_resource<torch_tensor_8_8_torch.float32_2> : tensor<8x8xf32>
    %c4_i64 = arith.constant 4 : i64
    %c2_i64 = arith.constant 2 : i64
    %cst_6 = stablehlo.constant dense_resource<torch_tensor_8_torch.float32> : tensor<8xf32>
    %cst_7 = stablehlo.constant dense_resource<torch_tensor_8_8_torch.float32_1> : tensor<8x8xf32>
    %c8_i64 = arith.constant 8 : i64
    %cst_8 = stablehlo.constant dense_resource<torch_tensor_64_8_torch.float32> : tensor<64x8xf32>
    %cst_9 = stablehlo.constant dense_resource<torch_tensor_8_8_torch.float32> : tensor<8x8xf32>
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %cst_10 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %cst_11 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_12 = stablehlo.constant dense<0.000000e+00> : tensor<f64>
    %cst_13 = stablehlo.constant dense<0x7F800000> : tensor<f32>
    %cst_14 = arith.constant dense<1> : tensor<1xi64>
    %c8 = arith.constant 8 : index
    %0 = shape.const_shape [8] : tensor<1xindex>
    %c4 = arith.constant 4 : index
    %cst_15 = arith.constant dense<5.000000e-01> : tensor<1xf64>
    %cst_16 = arith.constant dense<-1.000000e+04> : tensor<1xf64>
    %cst_17 = arith.constant dense<8> : tensor<1xi64>
    %cst_18 = arith.constant dense<1.000000e-05> : tensor<1xf64>
    %dim = tensor.dim %arg0, %c0 : tensor<?x?xi64>
    %1 = arith.index_cast %dim : index to i64
    %dim_19 = tensor.dim %arg0, %c1 : tensor<?x?xi64>
    %2 = arith.index_cast %dim_19 : index to i64
    %3 = "stablehlo.gather"(%cst_9, %arg0) <{dimension_numbers = #stablehlo.gather<offset_dims = [2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2>, indices_are_sorted = false, slice_sizes = array<i64: 1, 8>}> : (tensor<8x8xf32>, tensor<?x?xi64>) -> tensor<?x?x8xf32>
    %4 = stablehlo.convert %3 : tensor<?x?x8xf32>
    %from_elements = tensor.from_elements %2 : tensor<1xi64>
    %5 = stablehlo.convert %from_elements : tensor<1xi64>
    %6 = stablehlo.reshape %5 : (tensor<1xi64>) -> tensor<i64>
    %7 = stablehlo.subtract %6, %c : tensor<i64>
    %8 = stablehlo.convert %c_0 : (tensor<i64>) -> tensor<f64>
    %9 = stablehlo.convert %7 : (tensor<i64>) -> tensor<f64>
    %10 = stablehlo.divide %9, %8 : tensor<f64>
    %11 = stablehlo.ceil %10 : tensor<f64>
    %12 = stablehlo.convert %11 : (tensor<f64>) -> tensor<i64>
    %13 = stablehlo.reshape %12 : (tensor<i64>) -> tensor<1xi64>
    %14 = stablehlo.dynamic_iota %13, dim = 0 : (tensor<1xi64>) -> tensor<?xi64>
    %15 = shape.shape_of %14 : tensor<?xi64> -> tensor<1xindex>
    %16 = stablehlo.dynamic_broadcast_in_dim %14, %15, dims = [0] : (tensor<?xi64>, tensor<1xindex>) -> tensor<?xi64>
    %17 = stablehlo.dynamic_broadcast_in_dim %c_0, %15, dims = [] : (tensor<i64>, tensor<1xindex>) -> tensor<?xi64>
    %18 = stablehlo.multiply %16, %17 : tensor<?xi64>
    %19 = shape.shape_of %18 : tensor<?xi64> -> tensor<1xindex>
    %20 = stablehlo.dynamic_broadcast_in_dim %18, %19, dims = [0] : (tensor<?xi64>, tensor<1xindex>) -> tensor<?xi64>
    %21 = stablehlo.dynamic_broadcast_in_dim %c, %19, dims = [] : (tensor<i64>, tensor<1xindex>) -> tensor<?xi64>
    %22 = stablehlo.add %20, %21 : tensor<?xi64>
    %23 = "stablehlo.gather"(%cst_8, %22) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 8>}> : (tensor<64x8xf32>, tensor<?xi64>) -> tensor<?x8xf32>
    %24 = stablehlo.convert %23 : tensor<?x8xf32>
    %dim_20 = tensor.dim %24, %c0 : tensor<?x8xf32>
    %from_elements_21 = tensor.from_elements %c1, %dim_20, %c8 : tensor<3xindex>
    %25 = stablehlo.dynamic_reshape %24, %from_elements_21 : (tensor<?x8xf32>, tensor<3xindex>) -> tensor<1x?x8xf32>
    %26 = shape.shape_of %4 : tensor<?x?x8xf32> -> tensor<3xindex>
    %27 = shape.shape_of %25 : tensor<1x?x8xf32> -> tensor<3xindex>
    %28 = shape.cstr_broadcastable %26, %27 : tensor<3xindex>, tensor<3xindex>
    %29 = shape.assuming %28 -> (tensor<?x?x8xf32>) {
      %208 = shape.broadcast %26, %27 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %4, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %25, %208, dims = [0, 1, 2] : (tensor<1x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %211 = stablehlo.add %209, %210 : tensor<?x?x8xf32>
      shape.assuming_yield %211 : tensor<?x?x8xf32>
    }
    %30 = arith.muli %1, %2 : i64
    %from_elements_22 = tensor.from_elements %30, %c8_i64 : tensor<2xi64>
    %31 = stablehlo.dynamic_reshape %29, %from_elements_22 : (tensor<?x?x8xf32>, tensor<2xi64>) -> tensor<?x8xf32>
    %32 = stablehlo.transpose %cst_7, dims = [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %33 = stablehlo.dot_general %31, %32, contracting_dims = [1] x [0] : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
    %34 = stablehlo.convert %cst_14 : (tensor<1xi64>) -> tensor<1xf32>
    %35 = stablehlo.reshape %34 : (tensor<1xf32>) -> tensor<f32>
    %36 = shape.shape_of %33 : tensor<?x8xf32> -> tensor<2xindex>
    %37 = stablehlo.dynamic_broadcast_in_dim %33, %36, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %38 = stablehlo.dynamic_broadcast_in_dim %35, %36, dims = [] : (tensor<f32>, tensor<2xindex>) -> tensor<?x8xf32>
    %39 = stablehlo.multiply %37, %38 : tensor<?x8xf32>
    %40 = stablehlo.broadcast_in_dim %35, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %41 = stablehlo.multiply %40, %cst_6 : tensor<8xf32>
    %42 = shape.shape_of %39 : tensor<?x8xf32> -> tensor<2xindex>
    %43 = shape.broadcast %42, %0 : tensor<2xindex>, tensor<1xindex> -> tensor<2xindex>
    %44 = stablehlo.dynamic_broadcast_in_dim %39, %43, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %45 = stablehlo.dynamic_broadcast_in_dim %41, %43, dims = [1] : (tensor<8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %46 = stablehlo.add %44, %45 : tensor<?x8xf32>
    %from_elements_23 = tensor.from_elements %1, %2, %c8_i64 : tensor<3xi64>
    %47 = stablehlo.dynamic_reshape %46, %from_elements_23 : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %from_elements_24 = tensor.from_elements %1, %2, %c2_i64, %c4_i64 : tensor<4xi64>
    %48 = stablehlo.dynamic_reshape %47, %from_elements_24 : (tensor<?x?x8xf32>, tensor<4xi64>) -> tensor<?x?x2x4xf32>
    %49 = stablehlo.transpose %48, dims = [0, 2, 1, 3] : (tensor<?x?x2x4xf32>) -> tensor<?x2x?x4xf32>
    %50 = stablehlo.transpose %cst_5, dims = [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %51 = stablehlo.dot_general %31, %50, contracting_dims = [1] x [0] : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
    %52 = shape.shape_of %51 : tensor<?x8xf32> -> tensor<2xindex>
    %53 = stablehlo.dynamic_broadcast_in_dim %51, %52, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %54 = stablehlo.dynamic_broadcast_in_dim %35, %52, dims = [] : (tensor<f32>, tensor<2xindex>) -> tensor<?x8xf32>
    %55 = stablehlo.multiply %53, %54 : tensor<?x8xf32>
    %56 = stablehlo.multiply %40, %cst_4 : tensor<8xf32>
    %57 = shape.shape_of %55 : tensor<?x8xf32> -> tensor<2xindex>
    %58 = shape.broadcast %57, %0 : tensor<2xindex>, tensor<1xindex> -> tensor<2xindex>
    %59 = stablehlo.dynamic_broadcast_in_dim %55, %58, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %60 = stablehlo.dynamic_broadcast_in_dim %56, %58, dims = [1] : (tensor<8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %61 = stablehlo.add %59, %60 : tensor<?x8xf32>
    %62 = stablehlo.dynamic_reshape %61, %from_elements_23 : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %63 = stablehlo.dynamic_reshape %62, %from_elements_24 : (tensor<?x?x8xf32>, tensor<4xi64>) -> tensor<?x?x2x4xf32>
    %64 = stablehlo.transpose %63, dims = [0, 2, 1, 3] : (tensor<?x?x2x4xf32>) -> tensor<?x2x?x4xf32>
    %65 = stablehlo.transpose %cst_3, dims = [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %66 = stablehlo.dot_general %31, %65, contracting_dims = [1] x [0] : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
    %67 = shape.shape_of %66 : tensor<?x8xf32> -> tensor<2xindex>
    %68 = stablehlo.dynamic_broadcast_in_dim %66, %67, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %69 = stablehlo.dynamic_broadcast_in_dim %35, %67, dims = [] : (tensor<f32>, tensor<2xindex>) -> tensor<?x8xf32>
    %70 = stablehlo.multiply %68, %69 : tensor<?x8xf32>
    %71 = stablehlo.multiply %40, %cst_2 : tensor<8xf32>
    %72 = shape.shape_of %70 : tensor<?x8xf32> -> tensor<2xindex>
    %73 = shape.broadcast %72, %0 : tensor<2xindex>, tensor<1xindex> -> tensor<2xindex>
    %74 = stablehlo.dynamic_broadcast_in_dim %70, %73, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %75 = stablehlo.dynamic_broadcast_in_dim %71, %73, dims = [1] : (tensor<8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
    %76 = stablehlo.add %74, %75 : tensor<?x8xf32>
    %77 = stablehlo.dynamic_reshape %76, %from_elements_23 : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %78 = stablehlo.dynamic_reshape %77, %from_elements_24 : (tensor<?x?x8xf32>, tensor<4xi64>) -> tensor<?x?x2x4xf32>
    %79 = stablehlo.transpose %78, dims = [0, 2, 1, 3] : (tensor<?x?x2x4xf32>) -> tensor<?x2x?x4xf32>
    %80 = stablehlo.transpose %64, dims = [0, 1, 3, 2] : (tensor<?x2x?x4xf32>) -> tensor<?x2x4x?xf32>
    %81 = arith.muli %1, %c2_i64 : i64
    %from_elements_25 = tensor.from_elements %dim, %c2, %dim_19, %c4 : tensor<4xindex>
    %82 = stablehlo.dynamic_broadcast_in_dim %49, %from_elements_25, dims = [0, 1, 2, 3] : (tensor<?x2x?x4xf32>, tensor<4xindex>) -> tensor<?x2x?x4xf32>
    %from_elements_26 = tensor.from_elements %81, %2, %c4_i64 : tensor<3xi64>
    %83 = stablehlo.dynamic_reshape %82, %from_elements_26 : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    %from_elements_27 = tensor.from_elements %dim, %c2, %c4, %dim_19 : tensor<4xindex>
    %84 = stablehlo.dynamic_broadcast_in_dim %80, %from_elements_27, dims = [0, 1, 2, 3] : (tensor<?x2x4x?xf32>, tensor<4xindex>) -> tensor<?x2x4x?xf32>
    %from_elements_28 = tensor.from_elements %81, %c4_i64, %2 : tensor<3xi64>
    %85 = stablehlo.dynamic_reshape %84, %from_elements_28 : (tensor<?x2x4x?xf32>, tensor<3xi64>) -> tensor<?x4x?xf32>
    %dim_29 = tensor.dim %85, %c0 : tensor<?x4x?xf32>
    %dim_30 = tensor.dim %85, %c2 : tensor<?x4x?xf32>
    %from_elements_31 = tensor.from_elements %dim_29, %c4, %dim_30 : tensor<3xindex>
    %86 = stablehlo.dynamic_broadcast_in_dim %85, %from_elements_31, dims = [0, 1, 2] : (tensor<?x4x?xf32>, tensor<3xindex>) -> tensor<?x4x?xf32>
    %87 = stablehlo.dot_general %83, %86, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (tensor<?x?x4xf32>, tensor<?x4x?xf32>) -> tensor<?x?x?xf32>
    %from_elements_32 = tensor.from_elements %1, %c2_i64, %2, %2 : tensor<4xi64>
    %88 = stablehlo.dynamic_reshape %87, %from_elements_32 : (tensor<?x?x?xf32>, tensor<4xi64>) -> tensor<?x2x?x?xf32>
    %89 = stablehlo.convert %cst_15 : (tensor<1xf64>) -> tensor<1xf32>
    %90 = stablehlo.reshape %89 : (tensor<1xf32>) -> tensor<f32>
    %91 = shape.shape_of %88 : tensor<?x2x?x?xf32> -> tensor<4xindex>
    %92 = stablehlo.dynamic_broadcast_in_dim %88, %91, dims = [0, 1, 2, 3] : (tensor<?x2x?x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
    %93 = stablehlo.dynamic_broadcast_in_dim %90, %91, dims = [] : (tensor<f32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
    %94 = stablehlo.multiply %92, %93 : tensor<?x2x?x?xf32>
    %dim_33 = tensor.dim %arg1, %c0 : tensor<?x?xi64>
    %dim_34 = tensor.dim %arg1, %c1 : tensor<?x?xi64>
    %from_elements_35 = tensor.from_elements %dim_33, %c1, %dim_34 : tensor<3xindex>
    %95 = stablehlo.dynamic_reshape %arg1, %from_elements_35 : (tensor<?x?xi64>, tensor<3xindex>) -> tensor<?x1x?xi64>
    %dim_36 = tensor.dim %95, %c0 : tensor<?x1x?xi64>
    %dim_37 = tensor.dim %95, %c2 : tensor<?x1x?xi64>
    %from_elements_38 = tensor.from_elements %dim_36, %c1, %c1, %dim_37 : tensor<4xindex>
    %96 = stablehlo.dynamic_reshape %95, %from_elements_38 : (tensor<?x1x?xi64>, tensor<4xindex>) -> tensor<?x1x1x?xi64>
    %97 = stablehlo.convert %96 : (tensor<?x1x1x?xi64>) -> tensor<?x1x1x?xf32>
    %98 = stablehlo.convert %c_0 : (tensor<i64>) -> tensor<f32>
    %99 = shape.shape_of %97 : tensor<?x1x1x?xf32> -> tensor<4xindex>
    %100 = stablehlo.dynamic_broadcast_in_dim %98, %99, dims = [] : (tensor<f32>, tensor<4xindex>) -> tensor<?x1x1x?xf32>
    %101 = stablehlo.dynamic_broadcast_in_dim %97, %99, dims = [0, 1, 2, 3] : (tensor<?x1x1x?xf32>, tensor<4xindex>) -> tensor<?x1x1x?xf32>
    %102 = stablehlo.subtract %100, %101 : tensor<?x1x1x?xf32>
    %103 = stablehlo.convert %cst_16 : (tensor<1xf64>) -> tensor<1xf32>
    %104 = stablehlo.reshape %103 : (tensor<1xf32>) -> tensor<f32>
    %105 = shape.shape_of %102 : tensor<?x1x1x?xf32> -> tensor<4xindex>
    %106 = stablehlo.dynamic_broadcast_in_dim %102, %105, dims = [0, 1, 2, 3] : (tensor<?x1x1x?xf32>, tensor<4xindex>) -> tensor<?x1x1x?xf32>
    %107 = stablehlo.dynamic_broadcast_in_dim %104, %105, dims = [] : (tensor<f32>, tensor<4xindex>) -> tensor<?x1x1x?xf32>
    %108 = stablehlo.multiply %106, %107 : tensor<?x1x1x?xf32>
    %109 = shape.shape_of %94 : tensor<?x2x?x?xf32> -> tensor<4xindex>
    %110 = shape.shape_of %108 : tensor<?x1x1x?xf32> -> tensor<4xindex>
    %111 = shape.cstr_broadcastable %109, %110 : tensor<4xindex>, tensor<4xindex>
    %112 = shape.assuming %111 -> (tensor<?x2x?x?xf32>) {
      %208 = shape.broadcast %109, %110 : tensor<4xindex>, tensor<4xindex> -> tensor<4xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %94, %208, dims = [0, 1, 2, 3] : (tensor<?x2x?x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %108, %208, dims = [0, 1, 2, 3] : (tensor<?x1x1x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %211 = stablehlo.add %209, %210 : tensor<?x2x?x?xf32>
      shape.assuming_yield %211 : tensor<?x2x?x?xf32>
    }
    %dim_39 = tensor.dim %112, %c0 : tensor<?x2x?x?xf32>
    %dim_40 = tensor.dim %112, %c2 : tensor<?x2x?x?xf32>
    %113 = stablehlo.reduce(%112 init: %cst_10) applies stablehlo.maximum across dimensions = [3] : (tensor<?x2x?x?xf32>, tensor<f32>) -> tensor<?x2x?xf32>
    %from_elements_41 = tensor.from_elements %dim_39, %c2, %dim_40, %c1 : tensor<4xindex>
    %114 = stablehlo.dynamic_reshape %113, %from_elements_41 : (tensor<?x2x?xf32>, tensor<4xindex>) -> tensor<?x2x?x1xf32>
    %115 = shape.shape_of %112 : tensor<?x2x?x?xf32> -> tensor<4xindex>
    %116 = shape.shape_of %114 : tensor<?x2x?x1xf32> -> tensor<4xindex>
    %117 = shape.cstr_broadcastable %115, %116 : tensor<4xindex>, tensor<4xindex>
    %118 = shape.assuming %117 -> (tensor<?x2x?x?xf32>) {
      %208 = shape.broadcast %115, %116 : tensor<4xindex>, tensor<4xindex> -> tensor<4xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %112, %208, dims = [0, 1, 2, 3] : (tensor<?x2x?x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %114, %208, dims = [0, 1, 2, 3] : (tensor<?x2x?x1xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %211 = stablehlo.subtract %209, %210 : tensor<?x2x?x?xf32>
      shape.assuming_yield %211 : tensor<?x2x?x?xf32>
    }
    %119 = stablehlo.exponential %118 : tensor<?x2x?x?xf32>
    %120 = stablehlo.reduce(%119 init: %cst_11) applies stablehlo.add across dimensions = [3] : (tensor<?x2x?x?xf32>, tensor<f32>) -> tensor<?x2x?xf32>
    %dim_42 = tensor.dim %119, %c0 : tensor<?x2x?x?xf32>
    %dim_43 = tensor.dim %119, %c2 : tensor<?x2x?x?xf32>
    %from_elements_44 = tensor.from_elements %dim_42, %c2, %dim_43, %c1 : tensor<4xindex>
    %121 = stablehlo.dynamic_reshape %120, %from_elements_44 : (tensor<?x2x?xf32>, tensor<4xindex>) -> tensor<?x2x?x1xf32>
    %122 = shape.shape_of %119 : tensor<?x2x?x?xf32> -> tensor<4xindex>
    %123 = shape.shape_of %121 : tensor<?x2x?x1xf32> -> tensor<4xindex>
    %124 = shape.cstr_broadcastable %122, %123 : tensor<4xindex>, tensor<4xindex>
    %125 = shape.assuming %124 -> (tensor<?x2x?x?xf32>) {
      %208 = shape.broadcast %122, %123 : tensor<4xindex>, tensor<4xindex> -> tensor<4xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %119, %208, dims = [0, 1, 2, 3] : (tensor<?x2x?x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %121, %208, dims = [0, 1, 2, 3] : (tensor<?x2x?x1xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
      %211 = stablehlo.divide %209, %210 : tensor<?x2x?x?xf32>
      shape.assuming_yield %211 : tensor<?x2x?x?xf32>
    }
    %from_elements_45 = tensor.from_elements %dim, %c2, %dim_19, %dim_19 : tensor<4xindex>
    %126 = stablehlo.dynamic_broadcast_in_dim %125, %from_elements_45, dims = [0, 1, 2, 3] : (tensor<?x2x?x?xf32>, tensor<4xindex>) -> tensor<?x2x?x?xf32>
    %from_elements_46 = tensor.from_elements %81, %2, %2 : tensor<3xi64>
    %127 = stablehlo.dynamic_reshape %126, %from_elements_46 : (tensor<?x2x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    %128 = stablehlo.dynamic_broadcast_in_dim %79, %from_elements_25, dims = [0, 1, 2, 3] : (tensor<?x2x?x4xf32>, tensor<4xindex>) -> tensor<?x2x?x4xf32>
    %129 = stablehlo.dynamic_reshape %128, %from_elements_26 : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    %dim_47 = tensor.dim %129, %c0 : tensor<?x?x4xf32>
    %dim_48 = tensor.dim %129, %c1 : tensor<?x?x4xf32>
    %from_elements_49 = tensor.from_elements %dim_47, %dim_48, %c4 : tensor<3xindex>
    %130 = stablehlo.dynamic_broadcast_in_dim %129, %from_elements_49, dims = [0, 1, 2] : (tensor<?x?x4xf32>, tensor<3xindex>) -> tensor<?x?x4xf32>
    %131 = stablehlo.dot_general %127, %130, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (tensor<?x?x?xf32>, tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
    %from_elements_50 = tensor.from_elements %1, %c2_i64, %2, %c4_i64 : tensor<4xi64>
    %132 = stablehlo.dynamic_reshape %131, %from_elements_50 : (tensor<?x?x4xf32>, tensor<4xi64>) -> tensor<?x2x?x4xf32>
    %133 = stablehlo.transpose %132, dims = [0, 2, 1, 3] : (tensor<?x2x?x4xf32>) -> tensor<?x?x2x4xf32>
    %134 = stablehlo.dynamic_reshape %133, %from_elements_23 : (tensor<?x?x2x4xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %135 = shape.shape_of %29 : tensor<?x?x8xf32> -> tensor<3xindex>
    %136 = shape.shape_of %134 : tensor<?x?x8xf32> -> tensor<3xindex>
    %137 = shape.cstr_broadcastable %135, %136 : tensor<3xindex>, tensor<3xindex>
    %138 = shape.assuming %137 -> (tensor<?x?x8xf32>) {
      %208 = shape.broadcast %135, %136 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %29, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %134, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %211 = stablehlo.add %209, %210 : tensor<?x?x8xf32>
      shape.assuming_yield %211 : tensor<?x?x8xf32>
    }
    %139 = stablehlo.convert %138 : (tensor<?x?x8xf32>) -> tensor<?x?x8xf64>
    %140 = stablehlo.reduce(%139 init: %cst_12) applies stablehlo.add across dimensions = [2] : (tensor<?x?x8xf64>, tensor<f64>) -> tensor<?x?xf64>
    %dim_51 = tensor.dim %139, %c0 : tensor<?x?x8xf64>
    %dim_52 = tensor.dim %139, %c1 : tensor<?x?x8xf64>
    %from_elements_53 = tensor.from_elements %dim_51, %dim_52, %c1 : tensor<3xindex>
    %141 = stablehlo.dynamic_reshape %140, %from_elements_53 : (tensor<?x?xf64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %142 = stablehlo.convert %cst_17 : (tensor<1xi64>) -> tensor<1xf64>
    %143 = stablehlo.reshape %142 : (tensor<1xf64>) -> tensor<f64>
    %144 = shape.shape_of %141 : tensor<?x?x1xf64> -> tensor<3xindex>
    %145 = stablehlo.dynamic_broadcast_in_dim %141, %144, dims = [0, 1, 2] : (tensor<?x?x1xf64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %146 = stablehlo.dynamic_broadcast_in_dim %143, %144, dims = [] : (tensor<f64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %147 = stablehlo.divide %145, %146 : tensor<?x?x1xf64>
    %148 = shape.shape_of %139 : tensor<?x?x8xf64> -> tensor<3xindex>
    %149 = shape.shape_of %147 : tensor<?x?x1xf64> -> tensor<3xindex>
    %150 = shape.cstr_broadcastable %148, %149 : tensor<3xindex>, tensor<3xindex>
    %151 = shape.assuming %150 -> (tensor<?x?x8xf64>) {
      %208 = shape.broadcast %148, %149 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %139, %208, dims = [0, 1, 2] : (tensor<?x?x8xf64>, tensor<3xindex>) -> tensor<?x?x8xf64>
      %210 = stablehlo.dynamic_broadcast_in_dim %147, %208, dims = [0, 1, 2] : (tensor<?x?x1xf64>, tensor<3xindex>) -> tensor<?x?x8xf64>
      %211 = stablehlo.subtract %209, %210 : tensor<?x?x8xf64>
      shape.assuming_yield %211 : tensor<?x?x8xf64>
    }
    %152 = shape.shape_of %151 : tensor<?x?x8xf64> -> tensor<3xindex>
    %153 = stablehlo.dynamic_broadcast_in_dim %151, %152, dims = [0, 1, 2] : (tensor<?x?x8xf64>, tensor<3xindex>) -> tensor<?x?x8xf64>
    %154 = stablehlo.multiply %153, %153 : tensor<?x?x8xf64>
    %155 = stablehlo.reduce(%154 init: %cst_12) applies stablehlo.add across dimensions = [2] : (tensor<?x?x8xf64>, tensor<f64>) -> tensor<?x?xf64>
    %dim_54 = tensor.dim %154, %c0 : tensor<?x?x8xf64>
    %dim_55 = tensor.dim %154, %c1 : tensor<?x?x8xf64>
    %from_elements_56 = tensor.from_elements %dim_54, %dim_55, %c1 : tensor<3xindex>
    %156 = stablehlo.dynamic_reshape %155, %from_elements_56 : (tensor<?x?xf64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %157 = shape.shape_of %156 : tensor<?x?x1xf64> -> tensor<3xindex>
    %158 = stablehlo.dynamic_broadcast_in_dim %156, %157, dims = [0, 1, 2] : (tensor<?x?x1xf64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %159 = stablehlo.dynamic_broadcast_in_dim %143, %157, dims = [] : (tensor<f64>, tensor<3xindex>) -> tensor<?x?x1xf64>
    %160 = stablehlo.divide %158, %159 : tensor<?x?x1xf64>
    %161 = stablehlo.convert %160 : (tensor<?x?x1xf64>) -> tensor<?x?x1xf32>
    %162 = stablehlo.reduce(%138 init: %cst_11) applies stablehlo.add across dimensions = [2] : (tensor<?x?x8xf32>, tensor<f32>) -> tensor<?x?xf32>
    %dim_57 = tensor.dim %138, %c0 : tensor<?x?x8xf32>
    %dim_58 = tensor.dim %138, %c1 : tensor<?x?x8xf32>
    %from_elements_59 = tensor.from_elements %dim_57, %dim_58, %c1 : tensor<3xindex>
    %163 = stablehlo.dynamic_reshape %162, %from_elements_59 : (tensor<?x?xf32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %164 = stablehlo.convert %cst_17 : (tensor<1xi64>) -> tensor<1xf32>
    %165 = stablehlo.reshape %164 : (tensor<1xf32>) -> tensor<f32>
    %166 = shape.shape_of %163 : tensor<?x?x1xf32> -> tensor<3xindex>
    %167 = stablehlo.dynamic_broadcast_in_dim %163, %166, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %168 = stablehlo.dynamic_broadcast_in_dim %165, %166, dims = [] : (tensor<f32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %169 = stablehlo.divide %167, %168 : tensor<?x?x1xf32>
    %170 = stablehlo.convert %cst_18 : (tensor<1xf64>) -> tensor<1xf32>
    %171 = stablehlo.reshape %170 : (tensor<1xf32>) -> tensor<f32>
    %172 = shape.shape_of %161 : tensor<?x?x1xf32> -> tensor<3xindex>
    %173 = stablehlo.dynamic_broadcast_in_dim %161, %172, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %174 = stablehlo.dynamic_broadcast_in_dim %171, %172, dims = [] : (tensor<f32>, tensor<3xindex>) -> tensor<?x?x1xf32>
    %175 = stablehlo.add %173, %174 : tensor<?x?x1xf32>
    %176 = stablehlo.rsqrt %175 : tensor<?x?x1xf32>
    %177 = shape.shape_of %138 : tensor<?x?x8xf32> -> tensor<3xindex>
    %178 = shape.shape_of %169 : tensor<?x?x1xf32> -> tensor<3xindex>
    %179 = shape.cstr_broadcastable %177, %178 : tensor<3xindex>, tensor<3xindex>
    %180 = shape.assuming %179 -> (tensor<?x?x8xf32>) {
      %208 = shape.broadcast %177, %178 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %138, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %169, %208, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %211 = stablehlo.subtract %209, %210 : tensor<?x?x8xf32>
      shape.assuming_yield %211 : tensor<?x?x8xf32>
    }
    %181 = shape.shape_of %180 : tensor<?x?x8xf32> -> tensor<3xindex>
    %182 = shape.shape_of %176 : tensor<?x?x1xf32> -> tensor<3xindex>
    %183 = shape.cstr_broadcastable %181, %182 : tensor<3xindex>, tensor<3xindex>
    %184 = shape.assuming %183 -> (tensor<?x?x8xf32>) {
      %208 = shape.broadcast %181, %182 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %180, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %176, %208, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %211 = stablehlo.multiply %209, %210 : tensor<?x?x8xf32>
      shape.assuming_yield %211 : tensor<?x?x8xf32>
    }
    %185 = shape.shape_of %184 : tensor<?x?x8xf32> -> tensor<3xindex>
    %186 = shape.broadcast %185, %0 : tensor<3xindex>, tensor<1xindex> -> tensor<3xindex>
    %187 = stablehlo.dynamic_broadcast_in_dim %184, %186, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %188 = stablehlo.dynamic_broadcast_in_dim %cst_1, %186, dims = [2] : (tensor<8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %189 = stablehlo.multiply %187, %188 : tensor<?x?x8xf32>
    %190 = shape.shape_of %189 : tensor<?x?x8xf32> -> tensor<3xindex>
    %191 = shape.broadcast %190, %0 : tensor<3xindex>, tensor<1xindex> -> tensor<3xindex>
    %192 = stablehlo.dynamic_broadcast_in_dim %189, %191, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %193 = stablehlo.dynamic_broadcast_in_dim %cst, %191, dims = [2] : (tensor<8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
    %194 = stablehlo.add %192, %193 : tensor<?x?x8xf32>
    %from_elements_60 = tensor.from_elements %dim_33, %dim_34, %c1 : tensor<3xindex>
    %195 = stablehlo.dynamic_reshape %arg1, %from_elements_60 : (tensor<?x?xi64>, tensor<3xindex>) -> tensor<?x?x1xi64>
    %196 = stablehlo.convert %195 : (tensor<?x?x1xi64>) -> tensor<?x?x1xf32>
    %197 = shape.shape_of %194 : tensor<?x?x8xf32> -> tensor<3xindex>
    %198 = shape.shape_of %196 : tensor<?x?x1xf32> -> tensor<3xindex>
    %199 = shape.cstr_broadcastable %197, %198 : tensor<3xindex>, tensor<3xindex>
    %200 = shape.assuming %199 -> (tensor<?x?x8xf32>) {
      %208 = shape.broadcast %197, %198 : tensor<3xindex>, tensor<3xindex> -> tensor<3xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %194, %208, dims = [0, 1, 2] : (tensor<?x?x8xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %196, %208, dims = [0, 1, 2] : (tensor<?x?x1xf32>, tensor<3xindex>) -> tensor<?x?x8xf32>
      %211 = stablehlo.multiply %209, %210 : tensor<?x?x8xf32>
      shape.assuming_yield %211 : tensor<?x?x8xf32>
    }
    %201 = stablehlo.reduce(%200 init: %cst_11) applies stablehlo.add across dimensions = [1] : (tensor<?x?x8xf32>, tensor<f32>) -> tensor<?x8xf32>
    %202 = stablehlo.reduce(%196 init: %cst_11) applies stablehlo.add across dimensions = [1] : (tensor<?x?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
    %203 = stablehlo.clamp %35, %202, %cst_13 : (tensor<f32>, tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
    %204 = shape.shape_of %201 : tensor<?x8xf32> -> tensor<2xindex>
    %205 = shape.shape_of %203 : tensor<?x1xf32> -> tensor<2xindex>
    %206 = shape.cstr_broadcastable %204, %205 : tensor<2xindex>, tensor<2xindex>
    %207 = shape.assuming %206 -> (tensor<?x8xf32>) {
      %208 = shape.broadcast %204, %205 : tensor<2xindex>, tensor<2xindex> -> tensor<2xindex>
      %209 = stablehlo.dynamic_broadcast_in_dim %201, %208, dims = [0, 1] : (tensor<?x8xf32>, tensor<2xindex>) -> tensor<?x8xf32>
      %210 = stablehlo.dynamic_broadcast_in_dim %203, %208, dims = [0, 1] : (tensor<?x1xf32>, tensor<2xindex>) -> tensor<?x8xf32>
      %211 = stablehlo.divide %209, %210 : tensor<?x8xf32>
      shape.assuming_yield %211 : tensor<?x8xf32>
    }
    return %207 : tensor<?x8xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_8_torch.float32_4: "0x040000000000000000000000000000000000000000000000000000000000000000000000",
      torch_tensor_8_torch.float32_3: "0x040000000000803F0000803F0000803F0000803F0000803F0000803F0000803F0000803F",
      torch_tensor_8_torch.float32_2: "0x04000000617B48BEC8DD17BE0EB6D3BD4A57B0BE7584963C3D0F803DFAEE9CB998D3E93D",
      torch_tensor_8_8_torch.float32_3: "0x040000004ECF923E3A1D86BECB0468BD5E3B56BEF7D94EBE9AC1AB3DD7E9A93EEB0391BE801B5B3E7BB43BBE19088DBD19B08F3EC9C3A3BDE1DC033DAA137DBE4F179A3EE5333BBD546584BE6F04D43D38B580BEE2A38FBED570B03C20858F3EFEE6CCBD4D662A3EC38D9B3E4820703E50E93DBE1BBF1EBD2FDBE3BDD28F91BE502D19398E34883EF982983E251D073D6374A43D00BC1CBE1DA4883EBAA516BEBD7D7BBEA3015F3D2D00593E9C34A3BEB6A2A33E8F3C023E1FA67DBEC0F89BBD7A0C9D3E62E28ABE9DA1D3BDAC7BED3D9D969EBE0D78463E58753C3ED389603E14D166BEA24BB43E439A56BE0CB8B43EF7B8ADBE6548A1BEE15C5E3ED459173D0A16A73C",
      torch_tensor_8_torch.float32_1: "0x04000000AFA19DBEAC16A6BE11C9B03EA595B4BDCEAA903C694EC43DDF16763ECD7E9A3E",
      torch_tensor_8_8_torch.float32_2: "0x040000009C0090BEFB2CAEBD10F0443E08EC13BE6310983EA62379BECF0398BE0B4023BE45186A3DB3ACA63E6CD62CBEAA79013E0288B5BD6C069DBDA81A853E95498CBE36D0193D743BAA3E7EFE46BDE18C8C3E0BFCDEBDB6B6913E021BAFBE9FB650BDFA5C7EBDA0A9EA3DA7090E3E5DFD8A3E37C157BDF2B465BC9BED773E77EAC3BD09B09E3EBC0C71BE60B41CBD41909BBC958B213E6784773EB98965BD94F895BE2963333E3298D83D416E113E77545FBEA901693E1074AB3E1551FB3CB114A9BEC1257E3E8E3786BEF771A63D5171523D847229BEDA1EFC3DDCE8A1BE5DEAA43DC78365BE23981CBD44463A3DEA379A3E6ABC2CBE5EEF673EF2F637BD35F12BBE",
      torch_tensor_8_torch.float32: "0x04000000315E56BEFBC24F3D8A1EE73DE811CD3C49BA6ABE2A1DAD3E798652BE75E3943E",
      torch_tensor_8_8_torch.float32_1: "0x04000000C303F3BD34DFA7BEF268143E9737B03EF721CEBD66E395BE0232A4BE0E74B53DC64EDBBC2DD336BEEE5B923DC57C093ED6F78F3E4A8A8C3EE2C358BDED9D9FBEC192A3BE1004A93E840A203EB9D01D3E2A9F9CBE73A0A73EC77CAB3E676FA33E88B498BE0C9B08BE41FF78BE496BAB3E8F8F1BBE574A25BE3EAD3D3EF07927BEE34F32BE3058FDBC29320BBD9A028DBEF9E8963EFFB31FBEA66B003E99729D3E0295363E90074D3D86059A3E84AB423DE57F27BE843EAB3EFF5FAB3DFA9DB0BE8323CEBDE59B76BE91B59E3E22286FBDEE00A5BE5B12B6BC6D5D633E981DBC3DDAF4E43DAA7E063D8CF9063E426CB0BDE10410BE4733A9BE595E88BE92E81C3E",
      torch_tensor_64_8_torch.float32: "0x040000003EBA11BF3F836B3F392F8E3F981AA53FCE34BDBF8B4D2440C23CF2BE4FCDAB3EC18DD0BF00BC0CBFD6ACF5BE42D6FFBED09288BF57B68E3F2C0C10BEDE454E3F5C2DBFBD86E22F3FD69B56BF25C9693A5F86573F47D1CCBE170D853FD85FB73EACE77BBE6E5C134031DBF0BF90AE4BBDDCC185BF3DDD74BFB458093D3CC8353FC5ABD23F041AAEBFE16AB03E0D16053FAD4027C01326D9BF37B869BE43568F3E46DA7C3EEF769D3D190FAD3E59A7E83E0FF4E93EFA885DBFCC03483F12426DBFF01560BE1CD81BC0555495BD55350BBD9967763F2EC6B23EEFE46BBF812C66BD2B691FBFFE6CEDBEF7FCF53F731ACEBE95C0FD3DA017953F35626C3FE492B13FEA2462BFD47BD6BE1C094EBFCBCB103FDB401C3F5C0BEF3E22AFF93F9D1388BFF75C9EBD6A62EE3DC80F18BF0A399FBFF115D1BD504B84BF3212A0BE30AF7B3EBDEF84BEB25AF23D74D0793EA211953F41C0933E24F0C53EB3E34DBEB483F1BDD4CF443E13AC45BF843EF3BF4FD0053E9C4C34BF1B23A13E9A2B213E434EC53EDC96773F99B77DBF076C9A3EFAC8DBBDDA9A7F3F8B57FFBE2AD8423FF7481E3FF9CAA03EF7735A3E36DDF5BD2D8EB83E32C9A0BE1B138ABF0897763E93B7B2BF887687BD517AB7BE41E1C7BFCE93B5BE96608A3F2FA2063EB469C93FCB0B483F77118ABF8C8D38BFEF42BC3F08208D3E2AB22A3F52907EBF143D98BFDF1499BFEB430FBF9C91083F7153D03E3F07CA3E92A02F3E7844603F1FFD92BE1AC5823F5D5C98BDFCCD8BBFB0B7C83EDD32183FCB8A293F1E689ABF2B811B3F78120CBF3EE6953F0EACC73DB79F763F6C1F573FC277A0BF4AA17C3F6D43FDBEC13AA4BF6B89743F464CA43FE0752ABF9AAC103FDC4D933EFFB308BDF6EB87BF4558EABDB6C9AFBE351FC93FB136443EBD87C23E303B14BEEC3A233F460590BE5939AABF476B11BEC7BD08BF2BFC05BF8B8B5C3F051063BFF0B9563F1192933FAA6BE1BFAD26BDBFD5B9E0BFF8FC9B3DAD0F8ABF225DB83F357FE2BD1DAD133FF93B2DBE791F83BD21EB843F9625683F8D76F3BE0DE95EBF7B37143ECD90F33FF5E1C73E1A4521BD482D4DBFFCB7FDBE5F18B9BEFBC9153F06F893BF3ECE12BE146A47BEDE3BAFBDA17FB23F71CE183FE637F7BE4771BBBEDBDCA9BFECFED83F253104409A926FBED012353F087E143FE45E893EA7C503C094B5083FA40F09BF26195DBF5777C0BC47F9953FBA20CC3E157C4BBEDEF593BF8222A2BE60B7703F68CF92BFBC0D0F3FAFB04A3FA51B3DBE71553BBFD52CA5BD43E57ABFE7C5773D4258FABEB15050BF2EEB513FA71722BF86BAA53FFD3DBB3FBDD41EBF14077D3F7446DDBE468B1FBF6B6F5DBEAB33FABEF275493F8758DC3D2E2689BF06E5EEBD192C82BF5B5799BFCBF5F43E0E619DBF5A5DAFBFC792C53F100408BD3256D6BE93DD82BEFB5404BEC09E5FBDD312D13EC22C903FF6AFF73FD3FB803F1998803F4EF6DDBE710D9FBF236CA43F719F793E3DC6073F4C126EBC02160FC0E0A6BB3F190A9CBF43EC243F2F857B402AD2FEBD0737973E40EBC33E8ABA0CBF20797EBFA947AC3FA80BF93FA52AA5BFD15D16C03C6804C0D2CF683F9FD231BF7ECFFA3F3B4A8DBF45880A3F96FCC43FA8038B3F338A9F3F79ACEB3D7845CF3F3D69ED3E807EA63F098C5F3F2661853D21F3453FFE5A78BFCB3E63BF5AFAA2BEF636ABBEDE97E83EC676FF3E71C4603F4065C73EC633BB3FD381F53EE78C08BF92EE0DBD9D44283FCB589FBE77DF0FBF598CF7BE96D4A2BFD53132BE98DA0D3FD5033ABECB1970BE8EA1963E521D4C3FCFD1A13F6D7C6F3F80A30B3F28C9C4BFF5F79F3E8D743D3FD6A0B93F6F3F834006228F3F748EC8BF09F032BFFC0A133FDB789E3F70FA23BF7EB443BFEA9E763E826B2A3E0DD60EC0ADD1B13FDE9800BF2C00D73FE41083BF5ECCD73F55DD9BBFA3D4433F2B3B993F277936BF774C86BD3C1E0D407B80E43F82FD41BC77CB7A3F607488BFB4CFE23F31FB8EBE06C68DBE94B93F3F7AB924BF80A673BFD6048B3E98EC2B3F38CCEC3F0D71983FD60017BF2CF6763F6C32C1BFE45D10402D499D3F528EF8BE803AE83E24FCAC3FAC2BDE3E7C6403BFD27D3EBE11238D3E7DA5E03D7006B83E02F540BFBAE76A3E7B4682BEE23DCA3FA73A7ABE697C99BFCC6BD2BC3AB4E63FB7A287BFE8C759405B9411BF4E73F3BEF81FDF3F305051BE1101A2BE6599A53F8E31AC3F3299463EA42CC93FDBF5C3BE1892B23F587CAF3E0360CDBFA45916BF0FB3193FC827E03E088AC5BDFF18A93EF40440BE0EAAB6BFA1B1173F9D3F94BF0C7A123D67325D3E38846ABF35A9C73F9FD649C06AA40FBFE74FDCBE7E9CAABE58F0C5BF2E1F71BC77D09C3F5CFCCB3FE7D4D0BFD2F768BD5531213FA8D68A3E969C2FBFEABF8BBF54FFD63FA97D61BF087D143F597CBA3EA17FB43DDD48A7BF93D434BF4A2828BE24B278BFB2F283BF17B4253F903043BE7076373F1A0300C0D6371AC063B0603E4374D9BF359BA73F4FA5D4BF6ECB0BBF5A5321BF6E7822BF9D83793FF5E0563E94DBF43C38C8DA3F51CB39BF880646BF7EA1183FBA0DA0BFCDA2923F82453D3FCB68A03F8898E3BE1186513F826951BF597BB83E96ABCEBF8E4B1EC01718143D3137AFBE2E6DC3BE71F968BD51F7573FD2D02E3FC73D5940849AD5BFA1C7023FA36C92BEE88BAB3E0A02963F04D3A53F820F643F5DCDFABEA31996BF36E22FBF516E15C07D98C03DA1EE4EBE95CF73BD04C20040F66FACBEE5E6A63EFF02093FC094FC3FC07D54BE7677FABC06C5013EF3BFB53B9B594B3F7076D03E2CC8B8BE6EB6A73FB10D77BFC06F613F16DED1BD88502DBF2142D2BED32CCFBF4406023F48AB14403A4A6B3E4E9707BF",
      torch_tensor_8_8_torch.float32: "0x04000000851B90BF8A8093BFD64B80BE5D25DEBE1545593F8327313F6DCCA1BEC15F07C03801A53EF4B4A1BFFF30B33EBBC39D3E776FF53D936B9E3F8EF28E3F7C367DBEC223ADBF4614D9BF0410113F5D234B3F8B4D193F5B0DC7BFCAC6AEBE4E2FED3F6B0C403F2BE315BFEB8E31BEA4E13B3EC0D6B13F000DCB3F9C40723F33FB57BFC8131DBF6467013D2840FCBE70607E3ED01FE13ED637E63DF80A243F3CDFE13EB987D1BD9CDD4A3F534F94BE1712573D2FDA053F55571340B704BCBF9E18CBBF9F4F2CBFDE715F3FF415873FAA1C363E10DD6BBE0894C8BE5D150B3F1752CABE9476E4BE24783E3F75AFC23FAD455A40D9FDC3BF23F89DBFC2ECE83FFC300DBF"
    }
  }
#-}
