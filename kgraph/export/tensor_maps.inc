// Axes run from the contiguous one outwards.
struct MapFields {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint32_t rank;
  i64 sizes[5], byte_strides[4];
  cuuint32_t box[5], steps[5];
};

// The runtime finds the driver's function, so that nothing links to libcuda.
inline cudaError_t encode(CUtensorMap* map, const void* tensor, const MapFields& f) {
  static void* function = nullptr;
#if CUDART_VERSION >= 12050
  static const cudaError_t error =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
  static const cudaError_t error = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  if (error || !function) return error ? error : cudaErrorNotSupported;
  cuuint64_t sizes[5], strides[4];
  for (int axis = 0; axis < 5; ++axis) sizes[axis] = f.sizes[axis];
  for (int axis = 0; axis < 4; ++axis) strides[axis] = f.byte_strides[axis];
  const CUresult result = ((decltype(&cuTensorMapEncodeTiled))function)(
      map, f.type, f.rank, (void*)tensor, sizes, strides, f.box, f.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, f.swizzle,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}
