// A libcuda.so.1 for tests. cuda.h checks each signature. It is a driver for CUDA 13.0, so usually older than NVRTC.
#include <cuda.h>

#include <unistd.h>

#include "device.h"

namespace {

// The last is too old for NVRTC 13.
const Model MODELS[] = {{"sm_90", 90, 32}, {"sm_80", 80, 32}, {"sm_70", 70, 32}};
constexpr int VERSION = 13000;
constexpr std::pair NEWEST_PTX = {9, 0};
pid_t initializer;  // the process that called cuInit. As with NVIDIA's driver, its children can never use CUDA.
bool retained[std::size(MODELS)];
thread_local std::vector<int> contexts;

// CUDA_VISIBLE_DEVICES, or else the first two.
std::vector<int> visible;

void initialize() {
    if (initializer && initializer != getpid()) throw not_initialized;
    if (initializer) return;
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *at = listed ? listed : "0,1"; *at; at++)
        if (*at != ',') visible.push_back(*at - '0');
    if (visible.empty()) throw no_device;
    initializer = getpid();
}

const Model &model_of(int device) {
    require(device >= 0 && device < int(visible.size()), "no such device, or no cuInit");
    return MODELS[visible[device]];
}

int current_device() {
    require(!contexts.empty(), "no context is current", invalid_context);
    return contexts.back();
}

int most_shared_bytes(int device) { return (model_of(device).code == 80 ? 163 : 227) << 10; }

CUcontext context_of(int device) { return (CUcontext)(retained + device); }

void check_grid(Index grid, unsigned) {
    require(grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16, "the grid is too large");
}

bool runs_on(const Elf64_Ehdr &header, const Model &model) {
    int shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
    return header.e_machine == EM_CUDA && header.e_type == ET_EXEC && (header.e_flags >> shift & 0xff) == model.code;
}

std::string kernel_named_by(const Elf64_Sym &symbol, std::string name) {
    constexpr int STO_CUDA_ENTRY = 0x10;
    return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_other & STO_CUDA_ENTRY ? name : "";
}

// From __launch_bounds__, which the cubin keeps as an attribute in the section .nv.info.NAME.
unsigned most_threads(const Function &function) {
    constexpr int SIZED = 4, EIATTR_MAX_THREADS = 5;
    const char *image = function.module->image.data();
    auto &header = *(const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = sections_of(image);
    for (auto info = sections; info < sections + header.e_shnum; info++) {
        if (image + sections[header.e_shstrndx].sh_offset + info->sh_name != ".nv.info." + function.name) continue;
        for (const char *at = image + info->sh_offset; at < image + info->sh_offset + info->sh_size;) {
            if (at[0] == SIZED && at[1] == EIATTR_MAX_THREADS) return *(const uint32_t *)(at + 4);
            at += 4 + (at[0] == SIZED ? *(const uint16_t *)(at + 2) : 0);
        }
    }
    return MOST_THREADS;
}

Work launching(const CUDA_KERNEL_NODE_PARAMS &p) {
    require(p.blockDimX <= most_threads(*find<Function>(p.func)), "more threads than the kernel's launch bounds");
    Index grid = {p.gridDimX, p.gridDimY, p.gridDimZ}, block = {p.blockDimX, p.blockDimY, p.blockDimZ};
    return launching(p.func, grid, block, p.sharedMemBytes, p.kernelParams, p.extra);
}

// The driver's linker, only as far as its refusal of PTX from a newer toolkit. Nothing can be linked with it.
struct Linker : Object {};

void check_ptx(const char *text) {
    std::pair<int, int> version;
    const char *line = strstr(text, "\n.version ");
    require(line && sscanf(line, " .version %d.%d", &version.first, &version.second) == 2, "not PTX");
    if (version > NEWEST_PTX) throw newer_ptx;
}

const CUresult RESULTS[] = {
    CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NOT_FOUND, CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_ILLEGAL_ADDRESS,
    CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
};

// cuda-bindings asks for each function by its plain name, which cuda.h turns into that of its newest version.
std::map<std::string, void *> entries;

}  // namespace

#define ENTRY(name, parameters, ...) \
    static const auto entry_##name = entries[#name] = (void *)name; \
    extern "C" CUresult name parameters { return RESULTS[attempt([&] { __VA_ARGS__; })]; }

ENTRY(cuGetProcAddress, (const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *),
      *function = entries.count(name) ? entries[name] : nullptr)
// NVRTC looks here for the driver's cache of compiled code.
ENTRY(cuGetExportTable, (const void **table, const CUuuid *), *table = nullptr; throw not_found)
ENTRY(cuInit, (unsigned flags), require(!flags, "flags for cuInit"), initialize())
ENTRY(cuDriverGetVersion, (int *version), *version = VERSION)
ENTRY(cuDeviceGetCount, (int *count), model_of(0), *count = visible.size())
ENTRY(cuDeviceGet, (CUdevice *device, int index), model_of(index), *device = index)
ENTRY(cuDeviceGetName, (char *name, int room, CUdevice device),
      snprintf(name, room, "Emulated %s", model_of(device).architecture))
ENTRY(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice device),
      const Model &model = model_of(device);
      std::map<CUdevice_attribute, int> values = {
          {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, model.code / 10},
          {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, model.code % 10},
          {CU_DEVICE_ATTRIBUTE_WARP_SIZE, model.warp},
          {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, MOST_THREADS},
          {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_bytes(device)},
          {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 1},
          {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'500'000},
          {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
          {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, UINT16_MAX},
          {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, UINT16_MAX},
      };
      require(values.count(attribute), "this attribute is not emulated");
      *value = values[attribute])

ENTRY(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device),
      model_of(device), retained[device] = true, *context = context_of(device))
ENTRY(cuCtxPushCurrent, (CUcontext context),
      size_t device = (uintptr_t)context - (uintptr_t)retained;
      require(device < std::size(MODELS) && retained[device], "not a context", invalid_context);
      contexts.push_back(device))
ENTRY(cuCtxPopCurrent, (CUcontext *context), *context = context_of(current_device()), contexts.pop_back())
ENTRY(cuCtxSynchronize, (), synchronize())
ENTRY(cuCtxGetCurrent, (CUcontext *context), *context = contexts.empty() ? nullptr : context_of(contexts.back()))

ENTRY(cuMemAlloc, (CUdeviceptr *address, size_t size), *address = (CUdeviceptr)allocate(size))
ENTRY(cuMemFree, (CUdeviceptr address), deallocate((void *)address))
ENTRY(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t count, CUstream stream),
      submit(stream, copying((void *)to, true, from, false, count)))
ENTRY(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t count, CUstream stream),
      submit(stream, copying(to, false, (void *)from, true, count)))
ENTRY(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t count, CUstream stream),
      submit(stream, copying((void *)to, true, (void *)from, true, count)))

ENTRY(cuLinkCreate, (unsigned, CUjit_option *, void **, CUlinkState *state), create<Linker>(state))
ENTRY(cuLinkAddData,
      (CUlinkState state, CUjitInputType kind, void *data, size_t size, const char *, unsigned, CUjit_option *, void **),
      find<Linker>(state);
      require(kind == CU_JIT_INPUT_PTX && !((char *)data)[size - 1], "only terminated PTX is emulated");
      check_ptx((char *)data))
ENTRY(cuLinkDestroy, (CUlinkState state), destroy<Linker>(state))

ENTRY(cuModuleLoadData, (CUmodule *module, const void *image), load_module(module, (const char *)image))
ENTRY(cuModuleUnload, (CUmodule module), unload_module(module))
ENTRY(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name),
      *function = (CUfunction)function_of(module, name))
ENTRY(cuModuleGetFunctionCount, (unsigned *count, CUmodule module), *count = find<Module>(module)->functions.size())
ENTRY(cuModuleEnumerateFunctions, (CUfunction *functions, unsigned count, CUmodule module),
      require(count == find<Module>(module)->functions.size(), "the wrong number of functions");
      for (auto &[name, function] : find<Module>(module)->functions) functions[--count] = (CUfunction)function)
ENTRY(cuFuncGetName, (const char **name, CUfunction function), *name = find<Function>(function)->name.c_str())
ENTRY(cuFuncGetAttribute, (int *value, CUfunction_attribute attribute, CUfunction function),
      require(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, "this attribute is not emulated");
      *value = most_threads(*find<Function>(function)))
ENTRY(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute attribute, int value),
      require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "this attribute is not emulated");
      require(value >= 0 && value <= most_shared_bytes(current_device()), "more shared memory than the device has");
      find<Function>(function)->most_dynamic_bytes = value)
ENTRY(cuFuncGetParamInfo, (CUfunction function, size_t index, size_t *offset, size_t *size),
      const HostKernel &code = *find<Function>(function)->code;
      if (index >= code.parameter_count) throw invalid_value;
      *offset = *size = 0;
      for (size_t at = 0; at <= index; at++) {
          size_t end = *offset + *size;
          *size = code.parameter_sizes[at], *offset = (end + *size - 1) / *size * *size;
      })

ENTRY(cuStreamCreate, (CUstream *stream, unsigned flags),
      require(flags == CU_STREAM_NON_BLOCKING, "a stream that waits for the default stream"), create<Stream>(stream))
ENTRY(cuStreamDestroy, (CUstream stream), destroy_stream(stream))
ENTRY(cuLaunchKernel,
      (CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
       unsigned threads_z, unsigned shared, CUstream stream, void **arguments, void **extra),
      submit(stream, launching({function, x, y, z, threads_x, threads_y, threads_z, shared, arguments, extra})))

ENTRY(cuEventCreate, (CUevent *event, unsigned flags),
      require(!(flags & CU_EVENT_DISABLE_TIMING), "an event without a time"), create<Event>(event))
ENTRY(cuEventRecord, (CUevent event, CUstream stream), record_event(event, stream))
ENTRY(cuEventSynchronize, (CUevent event), find<Event>(event)->wait())
ENTRY(cuEventQuery, (CUevent event), query_event(event))
ENTRY(cuEventElapsedTime, (float *time, CUevent start, CUevent end), *time = milliseconds_between(start, end))
ENTRY(cuEventDestroy, (CUevent event), destroy<Event>(event))

ENTRY(cuGraphCreate, (CUgraph *graph, unsigned flags), require(!flags, "flags for a graph"), create<Graph>(graph))
ENTRY(cuGraphAddKernelNode,
      (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_KERNEL_NODE_PARAMS *launch),
      add_node(node, graph, after, count, launching(*launch)))
ENTRY(cuGraphAddMemcpyNode,
      (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_MEMCPY3D *copy, CUcontext context),
      CUDA_MEMCPY3D line = {};
      line.srcMemoryType = line.dstMemoryType = CU_MEMORYTYPE_DEVICE, line.Height = line.Depth = 1;
      line.srcDevice = copy->srcDevice, line.dstDevice = copy->dstDevice, line.WidthInBytes = copy->WidthInBytes;
      require(!memcmp(&line, copy, sizeof line), "only copies of one line within the device are emulated");
      require(context == context_of(current_device()), "a copy in another context", invalid_context);
      add_node(node, graph, after, count, copying((void *)line.dstDevice, true, (void *)line.srcDevice, true, line.WidthInBytes)))
ENTRY(cuGraphInstantiateWithFlags, (CUgraphExec *executable, CUgraph graph, unsigned long long flags),
      require(!flags, "these flags are not emulated"), instantiate(executable, graph))
ENTRY(cuGraphDestroy, (CUgraph graph), destroy<Graph>(graph))
ENTRY(cuGraphLaunch, (CUgraphExec executable, CUstream stream), launch_executable(executable, stream))
ENTRY(cuGraphExecDestroy, (CUgraphExec executable), destroy<Executable>(executable))
