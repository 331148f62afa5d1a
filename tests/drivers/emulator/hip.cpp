// A libamdhip64.so for tests. hip_runtime_api.h checks each signature.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "device.h"

namespace {

// The codes are LLVM's EF_AMDGPU_MACH_AMDGCN_*.
const Model MODELS[] = {{"gfx942", 0x4c, 64}, {"gfx90a", 0x3f, 64}, {"gfx1100", 0x41, 32}};
thread_local int chosen;

const Model &model_of(int device) {
    require(device >= 0 && device < int(std::size(MODELS)), "no such device");
    return MODELS[device];
}

int current_device() { return chosen; }

// AMD's hardware is told the threads along each axis, in 32 bits.
void check_grid(Index grid, unsigned threads) {
    require((uint64_t)grid.x * threads <= UINT32_MAX && grid.y <= 1 << 16 && grid.z <= 1 << 16, "the grid is too large");
}

bool runs_on(const Elf64_Ehdr &header, const Model &model) {
    return header.e_machine == EM_AMDGPU && header.e_type == ET_DYN && (header.e_flags & 0xff) == model.code;
}

// Each kernel has a descriptor, NAME.kd.
std::string kernel_named_by(const Elf64_Sym &, std::string name) {
    return name.ends_with(".kd") ? name.substr(0, name.size() - 3) : "";
}

Work copying(void *to, const void *from, size_t count, hipMemcpyKind kind) {
    bool within = kind == hipMemcpyDeviceToDevice;
    return copying(to, within || kind == hipMemcpyHostToDevice, from, within || kind == hipMemcpyDeviceToHost, count);
}

Index index_of(dim3 sizes) { return {sizes.x, sizes.y, sizes.z}; }

#define NAMED(code) {code, #code}
const struct { hipError_t code; const char *name; } RESULTS[] = {
    NAMED(hipSuccess), NAMED(hipErrorInvalidValue), NAMED(hipErrorInvalidHandle), NAMED(hipErrorInvalidContext),
    NAMED(hipErrorNotReady), NAMED(hipErrorOutOfMemory), NAMED(hipErrorNotFound), NAMED(hipErrorNoBinaryForGpu),
    NAMED(hipErrorIllegalAddress),
};

}  // namespace

const char *hipGetErrorName(hipError_t code) {
    for (auto result : RESULTS)
        if (result.code == code) return result.name;
    return "hipErrorUnknown";
}

#define ENTRY(name, parameters, ...) \
    extern "C" hipError_t name parameters { return RESULTS[attempt([&] { __VA_ARGS__; })].code; }

ENTRY(hipRuntimeGetVersion, (int *version), *version = HIP_VERSION)
ENTRY(hipGetDeviceCount, (int *count), *count = std::size(MODELS))
ENTRY(hipGetDevice, (int *device), *device = chosen)
ENTRY(hipSetDevice, (int device), model_of(device), chosen = device)
ENTRY(hipDeviceSynchronize, (), synchronize())
ENTRY(hipGetDeviceProperties, (hipDeviceProp_t *properties, int device),
      const Model &model = model_of(device);
      *properties = {};
      sprintf(properties->name, "Emulated %s", model.architecture);
      sprintf(properties->gcnArchName, "%s%s", model.architecture, model.warp == 64 ? ":sramecc+:xnack-" : "");
      properties->warpSize = model.warp;
      properties->maxThreadsPerBlock = MOST_THREADS;
      properties->sharedMemPerBlock = 64 << 10;
      properties->multiProcessorCount = 1;
      properties->maxGridSize[0] = INT32_MAX, properties->maxGridSize[1] = properties->maxGridSize[2] = 1 << 16)

ENTRY(hipMalloc, (void **address, size_t size), *address = allocate(size))
ENTRY(hipFree, (void *address), deallocate(address))
ENTRY(hipMemcpyAsync, (void *to, const void *from, size_t count, hipMemcpyKind kind, hipStream_t stream),
      submit(stream, copying(to, from, count, kind)))

ENTRY(hipModuleLoadData, (hipModule_t *module, const void *image), load_module(module, (const char *)image))
ENTRY(hipModuleUnload, (hipModule_t module), unload_module(module))
ENTRY(hipModuleGetFunction, (hipFunction_t *function, hipModule_t module, const char *name),
      *function = (hipFunction_t)function_of(module, name))

ENTRY(hipStreamCreateWithFlags, (hipStream_t *stream, unsigned flags),
      require(flags == hipStreamNonBlocking, "a stream that waits for the default stream"), create<Stream>(stream))
ENTRY(hipStreamDestroy, (hipStream_t stream), destroy_stream(stream))
ENTRY(hipModuleLaunchKernel,
      (hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
       unsigned threads_z, unsigned shared, hipStream_t stream, void **arguments, void **extra),
      submit(stream, launching(function, {x, y, z}, {threads_x, threads_y, threads_z}, shared, arguments, extra)))

ENTRY(hipEventCreate, (hipEvent_t *event), create<Event>(event))
ENTRY(hipEventRecord, (hipEvent_t event, hipStream_t stream), record_event(event, stream))
ENTRY(hipEventSynchronize, (hipEvent_t event), find<Event>(event)->wait())
ENTRY(hipEventQuery, (hipEvent_t event), query_event(event))
ENTRY(hipEventElapsedTime, (float *time, hipEvent_t start, hipEvent_t end), *time = milliseconds_between(start, end))
ENTRY(hipEventDestroy, (hipEvent_t event), destroy<Event>(event))

ENTRY(hipGraphCreate, (hipGraph_t *graph, unsigned flags), require(!flags, "flags for a graph"), create<Graph>(graph))
ENTRY(hipGraphAddKernelNode,
      (hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, const hipKernelNodeParams *p),
      Index grid = index_of(p->gridDim), block = index_of(p->blockDim);
      add_node(node, graph, after, count, launching(p->func, grid, block, p->sharedMemBytes, p->kernelParams, p->extra)))
ENTRY(hipGraphAddMemcpyNode1D,
      (hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, void *to, const void *from,
       size_t bytes, hipMemcpyKind kind),
      add_node(node, graph, after, count, copying(to, from, bytes, kind)))
ENTRY(hipGraphInstantiateWithFlags, (hipGraphExec_t *executable, hipGraph_t graph, unsigned long long flags),
      require(!flags, "these flags are not emulated"), instantiate(executable, graph))
ENTRY(hipGraphDestroy, (hipGraph_t graph), destroy<Graph>(graph))
ENTRY(hipGraphLaunch, (hipGraphExec_t executable, hipStream_t stream), launch_executable(executable, stream))
ENTRY(hipGraphExecDestroy, (hipGraphExec_t executable), destroy<Executable>(executable))
