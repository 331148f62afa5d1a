// A Level Zero driver that passes its work to an OpenCL driver, for the real loader to load.
//
// It is as lax as the specification allows and checks what the specification demands: nothing runs before the host asks
// about it, commands between two barriers run last to first, and a misuse ends the process with a message.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <level_zero/ze_ddi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s: not %s\n", __func__, #condition), abort()))
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))
#define OK ZE_RESULT_SUCCESS

enum { COMPUTE_GROUP = 1, TICKS_PER_SECOND = 100000000, CLOCK_BITS = 36, MOST_ARGUMENTS = 256, MOST_PARTS = 16 };

struct _ze_driver_handle_t { int unused; } the_driver;
struct _ze_device_handle_t { ze_device_type_t type; } npu = {ZE_DEVICE_TYPE_VPU}, gpu = {ZE_DEVICE_TYPE_GPU};
struct _ze_context_handle_t { int unused; };
struct _ze_module_build_log_handle_t { char *text; };
struct _ze_module_handle_t { cl_program program; char *unresolved, *names; int kernels; };
struct argument { size_t size; char value[8]; bool is_pointer; };
struct _ze_kernel_handle_t {
    ze_module_handle_t module;
    cl_kernel kernel;
    cl_uint count;
    size_t threads[3];
    struct argument arguments[MOST_ARGUMENTS];
    int uses;
};
struct command {
    enum { BARRIER, STAMP, COPY, LAUNCH } kind;
    void *to;
    const void *from;
    size_t size, total[3], threads[3];
    ze_kernel_handle_t kernel;
    struct argument *arguments;
};
struct _ze_command_list_handle_t { struct command *commands; size_t count; bool closed, pending; };
struct _ze_fence_handle_t { ze_command_queue_handle_t queue; ze_command_list_handle_t list; ze_fence_handle_t next; int polls; bool done; };
struct _ze_command_queue_handle_t { ze_fence_handle_t first, last; int fences; };

static cl_device_id cl_device;
static cl_context context;
static cl_command_queue cl_queue;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // of every queue and count

// For the tests to read and set.
int alive;  // objects that were made and not destroyed
int device_is_lost;

static ze_result_t counted(int *counter, int change) {
    __atomic_add_fetch(counter, change, __ATOMIC_SEQ_CST);
    return OK;
}

// The protocol of every function that gives an array.
static ze_result_t give(const void *items, size_t size, uint32_t available, uint32_t *count, void *out) {
    if (*count == 0 || *count > available) *count = available;
    if (out) memcpy(out, items, size * *count);
    return OK;
}

// Devices

static ze_result_t init(ze_init_flags_t flags) {
    cl_platform_id platform;
    if (context) return OK;
    if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &cl_device, NULL))
        return ZE_RESULT_ERROR_UNINITIALIZED;
    context = clCreateContext(NULL, 1, &cl_device, NULL, NULL, NULL);
    cl_queue = clCreateCommandQueueWithProperties(context, cl_device, NULL, NULL);
    return OK;
}

static ze_result_t get_drivers(uint32_t *count, ze_driver_handle_t *out) {
    return give((ze_driver_handle_t[]){&the_driver}, sizeof *out, 1, count, out);
}

static ze_result_t api_version(ze_driver_handle_t driver, ze_api_version_t *version) {
    *version = ZE_API_VERSION_1_2;
    return OK;
}

static ze_result_t driver_properties(ze_driver_handle_t driver, ze_driver_properties_t *out) {
    out->driverVersion = 0x1030001;
    return OK;
}

static ze_result_t extensions(ze_driver_handle_t driver, uint32_t *count, ze_driver_extension_properties_t *out) {
    return give(&(ze_driver_extension_properties_t){ZE_MODULE_PROGRAM_EXP_NAME, 1 << 16}, sizeof *out, 1, count, out);
}

static ze_result_t get_devices(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *out) {
    return give((ze_device_handle_t[]){&npu, &gpu}, sizeof *out, 2, count, out);
}

static ze_result_t device_properties(ze_device_handle_t device, ze_device_properties_t *out) {
    bool as_rate = out->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
    out->type = device->type;
    out->deviceId = 0x1234;
    out->numSlices = 2;
    out->numSubslicesPerSlice = 3;
    out->timerResolution = as_rate ? TICKS_PER_SECOND : 1000000000 / TICKS_PER_SECOND;
    out->timestampValidBits = CLOCK_BITS;
    strcpy(out->name, "Test driver");
    return OK;
}

static ze_result_t compute_properties(ze_device_handle_t device, ze_device_compute_properties_t *out) {
    *out = (ze_device_compute_properties_t){out->stype, out->pNext, 512, 512, 512, 512, -1, -1, -1, 65536, 3, {8, 16, 32}};
    return OK;
}

static ze_result_t module_abilities(ze_device_handle_t device, ze_device_module_properties_t *out) {
    out->flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_FP64;
    out->fp32flags = ZE_DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT;
    return OK;
}

static ze_result_t queue_groups(ze_device_handle_t device, uint32_t *count, ze_command_queue_group_properties_t *out) {
    *count = 2;
    for (int group = 0; out && group < 2; group++) {
        REQUIRE(out[group].stype == ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        out[group].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
        if (group == COMPUTE_GROUP) out[group].flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
        out[group].numQueues = 1;
    }
    return OK;
}

static ze_result_t create_context(ze_driver_handle_t driver, const ze_context_desc_t *desc, ze_context_handle_t *out) {
    *out = NEW(_ze_context_handle_t);
    return OK;
}

// Memory

static ze_result_t allocate_host(ze_context_handle_t in, const ze_host_mem_alloc_desc_t *desc, size_t size,
                                 size_t alignment, void **out) {
    return (*out = clSVMAlloc(context, CL_MEM_READ_WRITE, size, 0)) ? OK : ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
}

static ze_result_t allocate(ze_context_handle_t in, const ze_device_mem_alloc_desc_t *desc, size_t size,
                            size_t alignment, ze_device_handle_t device, void **out) {
    REQUIRE(device == &gpu);
    ze_result_t result = allocate_host(in, NULL, size, alignment, out);
    return result ? result : counted(&alive, 1);
}

static ze_result_t free_memory(ze_context_handle_t in, void *memory) {
    clSVMFree(context, memory);
    return counted(&alive, -1);
}

// Modules

static char *log_of(cl_program program) {
    size_t size = 0;
    if (program) clGetProgramBuildInfo(program, cl_device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *text = calloc(1, size + 1);
    if (size) clGetProgramBuildInfo(program, cl_device, CL_PROGRAM_BUILD_LOG, size, text, NULL);
    return text;
}

static ze_result_t give_log(char *text, ze_module_build_log_handle_t *out, ze_result_t result) {
    (*out = NEW(_ze_module_build_log_handle_t))->text = text;
    counted(&alive, 1);
    return result;
}

static ze_result_t create_module(ze_context_handle_t in, ze_device_handle_t device, const ze_module_desc_t *desc,
                                 ze_module_handle_t *out, ze_module_build_log_handle_t *log) {
    const uint8_t *code = desc->pInputModule;
    const char *flags = desc->pBuildFlags;
    ze_module_program_exp_desc_t one = {0, NULL, 1, &desc->inputSize, &code, &flags};
    const ze_module_program_exp_desc_t *parts = desc->pNext ? desc->pNext : &one;
    REQUIRE(!desc->pNext || parts->stype == ZE_STRUCTURE_TYPE_MODULE_PROGRAM_EXP_DESC);
    REQUIRE(parts->count <= MOST_PARTS);
    cl_program program, objects[MOST_PARTS];
    cl_int status;
    if (desc->format == ZE_MODULE_FORMAT_NATIVE) {
        program = clCreateProgramWithBinary(context, 1, &cl_device, &desc->inputSize, &code, NULL, &status);
        if (status || clBuildProgram(program, 0, NULL, "", NULL, NULL))
            return give_log(log_of(program), log, ZE_RESULT_ERROR_INVALID_NATIVE_BINARY);
    } else {
        for (uint32_t n = 0; n < parts->count; n++) {
            REQUIRE(strstr(parts->pBuildFlags[n], "-ze-fp32-correctly-rounded-divide-sqrt"));
            objects[n] = clCreateProgramWithIL(context, parts->pInputModules[n], parts->inputSizes[n], &status);
            if (status || clCompileProgram(objects[n], 0, NULL, "", 0, NULL, NULL, NULL, NULL))
                return give_log(log_of(objects[n]), log, ZE_RESULT_ERROR_MODULE_BUILD_FAILURE);
        }
        program = clLinkProgram(context, 0, NULL, "", parts->count, objects, NULL, NULL, &status);
        for (uint32_t n = 0; n < parts->count; n++) clReleaseProgram(objects[n]);
    }
    // Undefined symbols are no error yet.
    *(*out = NEW(_ze_module_handle_t)) = (struct _ze_module_handle_t){program, status ? log_of(program) : NULL};
    counted(&alive, 1);
    return give_log(strdup(""), log, OK);
}

static ze_result_t module_properties(ze_module_handle_t module, ze_module_properties_t *out) {
    out->flags = module->unresolved ? ZE_MODULE_PROPERTY_FLAG_IMPORTS : 0;
    return OK;
}

static ze_result_t dynamic_link(uint32_t count, ze_module_handle_t *modules, ze_module_build_log_handle_t *log) {
    REQUIRE(count == 1 && modules[0]->unresolved);
    return give_log(strdup(modules[0]->unresolved), log, ZE_RESULT_ERROR_MODULE_LINK_FAILURE);
}

static ze_result_t native_binary(ze_module_handle_t module, size_t *size, uint8_t *out) {
    size_t room = *size;
    REQUIRE(!clGetProgramInfo(module->program, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, NULL));
    REQUIRE(!out || (room >= *size && !clGetProgramInfo(module->program, CL_PROGRAM_BINARIES, sizeof out, &out, NULL)));
    return OK;
}

static ze_result_t kernel_names(ze_module_handle_t module, uint32_t *count, const char **out) {
    enum { ROOM = 4096 };
    if (!module->names) module->names = malloc(ROOM);
    REQUIRE(!clGetProgramInfo(module->program, CL_PROGRAM_KERNEL_NAMES, ROOM, module->names, NULL));
    const char *names[ROOM / 2];
    uint32_t found = 0;
    for (char *rest = module->names; rest;) names[found++] = strsep(&rest, ";");
    return give(names, sizeof *out, found, count, out);
}

static ze_result_t destroy_module(ze_module_handle_t module) {
    REQUIRE(module->kernels == 0);
    if (module->program) clReleaseProgram(module->program);
    free(module->unresolved), free(module->names), free(module);
    return counted(&alive, -1);
}

static ze_result_t log_string(ze_module_build_log_handle_t log, size_t *size, char *out) {
    REQUIRE(!out || *size > strlen(log->text));
    *size = strlen(log->text) + 1;
    if (out) strcpy(out, log->text);
    return OK;
}

static ze_result_t destroy_log(ze_module_build_log_handle_t log) {
    free(log->text), free(log);
    return counted(&alive, -1);
}

// Kernels

static ze_result_t create_kernel(ze_module_handle_t module, const ze_kernel_desc_t *desc, ze_kernel_handle_t *out) {
    cl_kernel kernel = clCreateKernel(module->program, desc->pKernelName, NULL);
    if (!kernel) return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
    *(*out = NEW(_ze_kernel_handle_t)) = (struct _ze_kernel_handle_t){module, kernel};
    clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof(cl_uint), &(*out)->count, NULL);
    REQUIRE((*out)->count <= MOST_ARGUMENTS);
    // OpenCL takes pointers and scalars by different calls, and refuses a pointer for a scalar.
    for (cl_uint n = 0; n < (*out)->count; n++) (*out)->arguments[n].is_pointer = !clSetKernelArgSVMPointer(kernel, n, NULL);
    counted(&module->kernels, 1);
    return counted(&alive, 1);
}

static ze_result_t kernel_properties(ze_kernel_handle_t kernel, ze_kernel_properties_t *out) {
    size_t required[3];
    clGetKernelWorkGroupInfo(kernel->kernel, cl_device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof required, required, NULL);
    *out = (ze_kernel_properties_t){out->stype, out->pNext, kernel->count, required[0], required[1], required[2]};
    out->maxSubgroupSize = out->maxNumSubgroups = 16;
    return OK;
}

static ze_result_t set_group_size(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    memcpy(kernel->threads, (size_t[]){x, y, z}, sizeof kernel->threads);
    return OK;
}

static ze_result_t set_argument(ze_kernel_handle_t kernel, uint32_t number, size_t size, const void *value) {
    REQUIRE(number < kernel->count && size <= sizeof kernel->arguments->value);
    memcpy(kernel->arguments[number].value, value, kernel->arguments[number].size = size);
    return OK;
}

static ze_result_t destroy_kernel(ze_kernel_handle_t kernel) {
    REQUIRE(kernel->uses == 0);
    counted(&kernel->module->kernels, -1);
    clReleaseKernel(kernel->kernel), free(kernel);
    return counted(&alive, -1);
}

// Lists. The events that an append can signal or wait for are not implemented.

#define EVENTS ze_event_handle_t signal, uint32_t waits, ze_event_handle_t *waited
#define APPEND(...) (REQUIRE(!signal && !waits), append(list, (struct command){__VA_ARGS__}))

static ze_result_t create_list(ze_context_handle_t in, ze_device_handle_t device, const ze_command_list_desc_t *desc,
                               ze_command_list_handle_t *out) {
    REQUIRE(desc->commandQueueGroupOrdinal == COMPUTE_GROUP);
    *out = NEW(_ze_command_list_handle_t);
    return counted(&alive, 1);
}

static ze_result_t append(ze_command_list_handle_t list, struct command command) {
    REQUIRE(!list->closed);
    list->commands = realloc(list->commands, ++list->count * sizeof command);
    list->commands[list->count - 1] = command;
    return OK;
}

static ze_result_t append_barrier(ze_command_list_handle_t list, EVENTS) { return APPEND(BARRIER); }

static ze_result_t append_stamp(ze_command_list_handle_t list, uint64_t *to, EVENTS) { return APPEND(STAMP, to); }

static ze_result_t append_copy(ze_command_list_handle_t list, void *to, const void *from, size_t size, EVENTS) {
    return APPEND(COPY, to, from, size);
}

static ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel, const ze_group_count_t *grid,
                                 EVENTS) {
    size_t *threads = kernel->threads, size = kernel->count * sizeof(struct argument);
    counted(&kernel->uses, 1);
    return APPEND(LAUNCH, .kernel = kernel, .arguments = memcpy(malloc(size + 1), kernel->arguments, size),
                  .total = {grid->groupCountX * threads[0], grid->groupCountY * threads[1], grid->groupCountZ * threads[2]},
                  .threads = {threads[0], threads[1], threads[2]});
}

static ze_result_t close_list(ze_command_list_handle_t list) {
    list->closed = true;
    return OK;
}

static ze_result_t destroy_list(ze_command_list_handle_t list) {
    REQUIRE(!list->pending);
    for (struct command *command = list->commands; command < list->commands + list->count; command++) {
        if (command->kernel) counted(&command->kernel->uses, -1);
        free(command->arguments);
    }
    free(list->commands), free(list);
    return counted(&alive, -1);
}

static void run_command(const struct command *command) {
    if (command->kind == STAMP) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        uint64_t ticks = now.tv_sec * TICKS_PER_SECOND + now.tv_nsec / (1000000000 / TICKS_PER_SECOND);
        *(uint64_t *)command->to = ticks | ~0ull << CLOCK_BITS;  // the other bits mean nothing
    } else if (command->kind == COPY) {
        memcpy(command->to, command->from, command->size);
    } else {
        cl_kernel kernel = command->kernel->kernel;
        for (cl_uint n = 0; n < command->kernel->count; n++) {
            struct argument *argument = &command->arguments[n];
            REQUIRE(!(argument->is_pointer ? clSetKernelArgSVMPointer(kernel, n, *(void **)argument->value)
                                           : clSetKernelArg(kernel, n, argument->size, argument->value)));
        }
        REQUIRE(!clEnqueueNDRangeKernel(cl_queue, kernel, 3, NULL, command->total, command->threads, 0, NULL, NULL));
        REQUIRE(!clFinish(cl_queue));
    }
}

static void run_list(ze_command_list_handle_t list) {
    for (size_t start = 0, end = 0; start < list->count; start = ++end) {
        while (end < list->count && list->commands[end].kind != BARRIER) end++;
        for (size_t n = end; n > start; n--) run_command(&list->commands[n - 1]);
    }
}

// Queues and fences

static ze_result_t create_queue(ze_context_handle_t in, ze_device_handle_t device, const ze_command_queue_desc_t *desc,
                                ze_command_queue_handle_t *out) {
    REQUIRE(desc->ordinal == COMPUTE_GROUP && desc->index == 0);
    *out = NEW(_ze_command_queue_handle_t);
    return counted(&alive, 1);
}

static ze_result_t destroy_queue(ze_command_queue_handle_t queue) {
    REQUIRE(queue->fences == 0);
    free(queue);
    return counted(&alive, -1);
}

static ze_result_t execute(ze_command_queue_handle_t queue, uint32_t count, ze_command_list_handle_t *lists,
                           ze_fence_handle_t fence) {
    if (device_is_lost) return ZE_RESULT_ERROR_DEVICE_LOST;
    pthread_mutex_lock(&lock);
    REQUIRE(count == 1 && lists[0]->closed && !lists[0]->pending && fence->queue == queue && !fence->list);
    (fence->list = lists[0])->pending = true;
    *(queue->first ? &queue->last->next : &queue->first) = fence;
    queue->last = fence;
    pthread_mutex_unlock(&lock);
    return OK;
}

static ze_result_t create_fence(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc, ze_fence_handle_t *out) {
    (*out = NEW(_ze_fence_handle_t))->queue = queue;
    counted(&queue->fences, 1);
    return counted(&alive, 1);
}

// The first few polls of a fence find it unfinished.
static ze_result_t wait_for_fence(ze_fence_handle_t fence, uint64_t timeout) {
    pthread_mutex_lock(&lock);
    REQUIRE(fence->list);
    while (!fence->done && (timeout || ++fence->polls > 3)) {
        ze_fence_handle_t next = fence->queue->first;
        if (!device_is_lost) run_list(next->list);
        next->list->pending = false;
        next->done = true;
        fence->queue->first = next->next;
    }
    ze_result_t result = !fence->done ? ZE_RESULT_NOT_READY : device_is_lost ? ZE_RESULT_ERROR_DEVICE_LOST : OK;
    pthread_mutex_unlock(&lock);
    return result;
}

static ze_result_t destroy_fence(ze_fence_handle_t fence) {
    REQUIRE(fence->done || !fence->list);
    counted(&fence->queue->fences, -1);
    free(fence);
    return counted(&alive, -1);
}

// The tables that the loader asks for. The build adds an empty one for each of the others.

#define TABLE(Name, name, ...)                                                                      \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t version, ze_##name##_dditable_t *out) { \
        *out = (ze_##name##_dditable_t){__VA_ARGS__};                                               \
        return OK;                                                                                  \
    }

TABLE(Global, global, .pfnInit = init)
TABLE(Driver, driver, .pfnGet = get_drivers, .pfnGetApiVersion = api_version, .pfnGetProperties = driver_properties,
      .pfnGetExtensionProperties = extensions)
TABLE(Device, device, .pfnGet = get_devices, .pfnGetProperties = device_properties,
      .pfnGetComputeProperties = compute_properties, .pfnGetModuleProperties = module_abilities,
      .pfnGetCommandQueueGroupProperties = queue_groups)
TABLE(Context, context, .pfnCreate = create_context)
TABLE(Mem, mem, .pfnAllocHost = allocate_host, .pfnAllocDevice = allocate, .pfnFree = free_memory)
TABLE(Module, module, .pfnCreate = create_module, .pfnGetProperties = module_properties, .pfnDynamicLink = dynamic_link,
      .pfnGetNativeBinary = native_binary, .pfnGetKernelNames = kernel_names, .pfnDestroy = destroy_module)
TABLE(ModuleBuildLog, module_build_log, .pfnGetString = log_string, .pfnDestroy = destroy_log)
TABLE(Kernel, kernel, .pfnCreate = create_kernel, .pfnGetProperties = kernel_properties,
      .pfnSetGroupSize = set_group_size, .pfnSetArgumentValue = set_argument, .pfnDestroy = destroy_kernel)
TABLE(CommandList, command_list, .pfnCreate = create_list, .pfnAppendBarrier = append_barrier,
      .pfnAppendWriteGlobalTimestamp = append_stamp, .pfnAppendMemoryCopy = append_copy,
      .pfnAppendLaunchKernel = append_launch, .pfnClose = close_list, .pfnDestroy = destroy_list)
TABLE(CommandQueue, command_queue, .pfnCreate = create_queue, .pfnExecuteCommandLists = execute,
      .pfnDestroy = destroy_queue)
TABLE(Fence, fence, .pfnCreate = create_fence, .pfnHostSynchronize = wait_for_fence, .pfnDestroy = destroy_fence)
