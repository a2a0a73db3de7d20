// A stand-in for libcuda.so.1 that describes an H100 and runs nothing. It has the functions that Triton calls.
// It is compiled against the cuda.h that Triton ships, which checks every signature and names every constant.

#include <cuda.h>
#include <stdint.h>
#include <string.h>

enum { MAX_SHARED_MEMORY = 232448, MAX_THREADS = 1024, MAX_RANK = 5 };

// Python sets `on_launch` to see each launch, and reads `tensor_maps`, which counts those encoded.
void (*on_launch)(const CUlaunchConfig *config, CUfunction function, void **parameters);
_Atomic long tensor_maps;

static _Atomic uintptr_t modules;
static _Thread_local CUcontext context;
static _Thread_local const char *last_error = "no error";

// An error names the rule that was broken, which Triton then puts in its exception.
#define REQUIRE(condition)                                                                                             \
  if (!(condition)) {                                                                                                  \
    last_error = "the stub driver requires " #condition;                                                               \
    return CUDA_ERROR_INVALID_VALUE;                                                                                   \
  }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = last_error;
  return CUDA_SUCCESS;
}

// Devices and contexts. As with the real driver, a new thread has no current context.

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MAX_SHARED_MEMORY; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = MAX_SHARED_MEMORY + 1024; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
  default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) {
  *primary = (CUcontext)(uintptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  REQUIRE(context != NULL);
  *device = (CUdevice)((uintptr_t)context - 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *current) {
  *current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext current) {
  context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

// Every address counts as the device's own, so CPU tensors can stand for a GPU's.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
  *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

// Kernels. A module's handle is a serial number, and its one function has the same handle.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)++modules;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  REQUIRE(config->gridDimX <= INT32_MAX && config->gridDimY <= 65535 && config->gridDimZ <= 65535);
  REQUIRE(config->blockDimX * config->blockDimY * config->blockDimZ <= MAX_THREADS);
  REQUIRE(config->sharedMemBytes <= MAX_SHARED_MEMORY);
  if (on_launch != NULL)
    on_launch(config, function, parameters);
  return CUDA_SUCCESS;
}

// Tensor maps. The limits are those that cuda.h documents for cuTensorMapEncodeTiled, in its order. Packed types and
// interleaved layouts have further limits, and are refused because no kernel here uses them.

// A real map is opaque. This one holds every argument, so two maps are equal only if they were encoded alike.
typedef struct {
  uint64_t address, shape[MAX_RANK], strides[MAX_RANK - 1];
  uint32_t box[MAX_RANK];
  uint8_t steps[MAX_RANK], rank, type, swizzle, promotion, fill;
} TensorMap;
_Static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap), "the arguments must fit in a tensor map");

static unsigned element_bytes(CUtensorMapDataType type) {
  switch (type) {
  case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
  case CU_TENSOR_MAP_DATA_TYPE_UINT16:
  case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
  case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
  case CU_TENSOR_MAP_DATA_TYPE_UINT64:
  case CU_TENSOR_MAP_DATA_TYPE_INT64:
  case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
  default: return 4;
  }
}

static unsigned swizzle_bytes(CUtensorMapSwizzle swizzle) {
  return swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32 : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64 : 128;
}

// Dimensions run from the innermost to the outermost. Strides are in bytes, and the innermost has none.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE(context != NULL);
  REQUIRE((uintptr_t)map % 64 == 0);
  REQUIRE(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ);
  REQUIRE(rank >= 1 && rank <= MAX_RANK);
  REQUIRE((uintptr_t)address % 16 == 0);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(shape[i] >= 1 && shape[i] <= 1ull << 32);
    REQUIRE(i + 1 == rank || (strides[i] % 16 == 0 && strides[i] < 1ull << 40));
    REQUIRE(box[i] >= 1 && box[i] <= 256);
    REQUIRE(steps[i] >= 1 && steps[i] <= 8);
  }
  unsigned row_bytes = box[0] * element_bytes(type);
  REQUIRE(row_bytes % 16 == 0);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= swizzle_bytes(swizzle));
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);

  memset(map, 0, sizeof *map);
  TensorMap *fields = (TensorMap *)map;
  fields->address = (uintptr_t)address;
  memcpy(fields->shape, shape, rank * sizeof *shape);
  memcpy(fields->strides, strides, (rank - 1) * sizeof *strides);
  memcpy(fields->box, box, rank * sizeof *box);
  for (unsigned i = 0; i < rank; i++)
    fields->steps[i] = steps[i];
  fields->rank = rank;
  fields->type = type;
  fields->swizzle = swizzle;
  fields->promotion = promotion;
  fields->fill = fill;
  tensor_maps++;
  return CUDA_SUCCESS;
}
