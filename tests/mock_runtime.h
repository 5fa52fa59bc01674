// As much of CUDA's runtime as exported files use. Device memory is the host's, and the tests run each launch.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CUDART_VERSION 13000
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define exit leave
namespace std { inline void leave(int status) { throw status; } }

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNotSupported };
enum { cudaDevAttrMultiProcessorCount, cudaFuncAttributeMaxDynamicSharedMemorySize, cudaEnableDefault,
       cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaLaunchAttributeProgrammaticStreamSerialization };
typedef void *cudaStream_t, *cudaEvent_t;
struct dim3 { unsigned x, y, z; dim3(unsigned x, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {} };
struct cudaLaunchAttribute { int id; struct { int programmaticStreamSerializationAllowed; } val; };
struct cudaLaunchConfig_t { dim3 grid, block; size_t shared; cudaStream_t stream; cudaLaunchAttribute* attrs; unsigned n; };

extern "C" {
int (*on_launch)(const void* kernel, unsigned* grid, unsigned threads, size_t shared, bool early, void** arguments);
}
static bool timing;
static const void* prepared[16];

inline const char* cudaGetErrorString(cudaError_t) { return "the mock runtime's error"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 5, cudaSuccess; }
inline cudaError_t cudaMalloc(void** p, size_t n) { return *p = aligned_alloc(256, (n + 255) / 256 * 256), cudaSuccess; }
inline cudaError_t cudaFree(void* p) { return free(p), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t n, int) { return memcpy(to, from, n), cudaSuccess; }
inline cudaError_t cudaMemset(void* p, int byte, size_t n) { return memset(p, byte, n), cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* p, int byte, size_t n, cudaStream_t) { return cudaMemset(p, byte, n); }
inline cudaError_t cudaStreamCreate(cudaStream_t*) { return timing = false, cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaEventCreate(cudaEvent_t*) { return timing = true, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 1, cudaSuccess; }

inline cudaError_t cudaFuncSetAttribute(const void* kernel, int, int bytes) {
  const void** slot = prepared;
  while (*slot && *slot != kernel) ++slot;
  if (bytes > 48 << 10) *slot = kernel;
  return cudaSuccess;
}

inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                    cudaStream_t, bool early = false) {
  bool fits = shared <= 48 << 10;
  for (const void* each : prepared) fits |= each == kernel;
  return fits && (timing || on_launch(kernel, &grid.x, block.x, shared, early, arguments)) ? cudaSuccess
                                                                                           : cudaErrorInvalidValue;
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void** arguments) {
  const bool early = c->n && c->attrs->val.programmaticStreamSerializationAllowed;
  return cudaLaunchKernel(kernel, c->grid, c->block, arguments, c->shared, c->stream, early);
}

// A tensor map holds what it was encoded from. Types and swizzles are their sizes in bytes.
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef int CUresult, CUtensorMapDataType, CUtensorMapSwizzle;
struct CUtensorMap { uint64_t address; uint32_t type, swizzle, rank, sizes[5], strides[5], box[5], steps[5], rest[7]; };
enum { CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1, CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 2, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 2,
       CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 4, CU_TENSOR_MAP_SWIZZLE_NONE = 0, CU_TENSOR_MAP_SWIZZLE_32B = 32,
       CU_TENSOR_MAP_SWIZZLE_64B = 64, CU_TENSOR_MAP_SWIZZLE_128B = 128, CUDA_SUCCESS = 0,
       CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                                       const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int,
                                       int swizzle, int, int) {
  *map = {(uint64_t)address, (uint32_t)type, (uint32_t)swizzle, rank};
  for (uint32_t axis = 0; axis < rank; ++axis) {
    map->sizes[axis] = sizes[axis], map->strides[axis] = axis ? strides[axis - 1] : type;
    map->box[axis] = box[axis], map->steps[axis] = steps[axis];
    if (!sizes[axis] || map->address % 16 || (axis && map->strides[axis] % 16)) return 1;
  }
  return CUDA_SUCCESS;
}

inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int, void*) {
  return *function = strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : (void*)cuTensorMapEncodeTiled, cudaSuccess;
}
