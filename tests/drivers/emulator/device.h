// What the CUDA and HIP test drivers share: memory, modules, streams, events and graphs.
//
// It is stricter than a real driver. Handles are never used again, each belongs to one device that must be current,
// and work is put off until somebody waits for it, so that a missing wait gives a wrong answer.
#pragma once
#include <elf.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

using emulator::HostKernel;
using emulator::Index;

enum Status {
    ok, invalid_value, invalid_handle, invalid_context, not_ready, no_memory, not_found, no_binary, faulted,
    not_initialized, no_device, newer_ptx,  // only CUDA's
};

struct Model { const char *architecture; unsigned code, warp; };  // `code` names the architecture in an ELF file
constexpr size_t MEMORY_BYTES = 1 << 30;
constexpr unsigned MOST_THREADS = 1024, PLAIN_SHARED_BYTES = 48 << 10;

// Each vendor's file defines these.
const Model &model_of(int device);
int current_device();
void check_grid(Index grid, unsigned threads);
bool runs_on(const Elf64_Ehdr &header, const Model &model);
std::string kernel_named_by(const Elf64_Sym &symbol, std::string name);

std::recursive_mutex lock;
std::string complaints;
const HostKernel *(*host_kernel)(const char *image, const char *name, const char *architecture);

// For what a correct caller never does. It is noted too, since a caller may swallow the status.
void require(bool condition, const std::string &complaint, Status status = invalid_value) {
    if (condition) return;
    complaints += complaint + "\n";
    fprintf(stderr, "test driver: %s\n", complaint.c_str());
    throw status;
}

template <class Body> Status attempt(Body body) {
    std::lock_guard guard(lock);
    try {
        body();
        return ok;
    } catch (Status status) {
        return status;
    }
}

// Handles

struct Object {
    int device = current_device();
    virtual ~Object() = default;
};

// Never destroyed, since threads may outlive the library's destructors.
auto &objects = *new std::map<const void *, std::shared_ptr<Object>>;
uintptr_t last_handle = 1 << 12;

template <class T, class Handle> T &create(Handle *handle) {
    require(handle, "no place for a new handle");
    auto object = std::make_shared<T>();
    objects[*handle = (Handle)(last_handle += 16)] = object;
    return *object;
}

template <class T> std::shared_ptr<T> find(const void *handle) {
    auto found = objects.find(handle);
    auto object = found == objects.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
    require(bool(object), std::string("not a live handle of ") + typeid(T).name(), invalid_handle);
    require(object->device == current_device(), "a handle of a device that is not current", invalid_context);
    return object;
}

template <class T> void destroy(const void *handle) {
    find<T>(handle);
    objects.erase(handle);
}

// Memory

struct Allocation { size_t size; int device; };
auto &allocations = *new std::map<const char *, Allocation, std::greater<>>;

bool is_device_memory(const char *address, size_t count) {
    auto found = allocations.lower_bound(address);
    if (found == allocations.end() || found->second.device != current_device()) return false;
    size_t offset = address - found->first;
    return offset <= found->second.size && count <= found->second.size - offset;
}

void *allocate(size_t size) {
    Allocation allocation = {size, current_device()};
    require(size, "an allocation of no bytes");
    if (size > MEMORY_BYTES) throw no_memory;
    auto address = (char *)aligned_alloc(256, size / 256 * 256 + 256);
    allocations[address] = allocation;
    return memset(address, 0xff, size);
}

void deallocate(void *address) {
    require(allocations.count((char *)address) && is_device_memory((char *)address, 1), "freeing what was not allocated");
    allocations.erase((char *)address);
    free(address);
}

using Work = std::function<void()>;

Work copying(void *to, bool to_device, const void *from, bool from_device, size_t count) {
    auto check = [=] {
        require(to && from && count, "an empty copy");
        require(is_device_memory((char *)to, count) == to_device, "a copy to the wrong kind of memory");
        require(is_device_memory((char *)from, count) == from_device, "a copy from the wrong kind of memory");
    };
    check();
    return [=] { check(), memcpy(to, from, count); };
}

// Modules

struct Module : Object {
    std::string image;
    std::map<std::string, void *> functions;
};

struct Function : Object {
    std::shared_ptr<Module> module;
    std::string name;
    const HostKernel *code = nullptr;
    unsigned most_dynamic_bytes = PLAIN_SHARED_BYTES;
};

const Elf64_Shdr *sections_of(const char *image) { return (Elf64_Shdr *)(image + ((Elf64_Ehdr *)image)->e_shoff); }

template <class Handle> void load_module(Handle *handle, const char *image) {
    auto &header = *(const Elf64_Ehdr *)image;
    require(!memcmp(image, ELFMAG, SELFMAG), "an image that is not ELF", no_binary);
    if (!runs_on(header, model_of(current_device()))) throw no_binary;
    Module &module = create<Module>(handle);
    module.image.assign(image, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));
    const Elf64_Shdr *sections = sections_of(image);
    for (auto table = sections; table < sections + header.e_shnum; table++)
        for (size_t at = 0; table->sh_type == SHT_SYMTAB && at < table->sh_size; at += sizeof(Elf64_Sym)) {
            auto &symbol = *(const Elf64_Sym *)(image + table->sh_offset + at);
            auto name = kernel_named_by(symbol, image + sections[table->sh_link].sh_offset + symbol.st_name);
            if (name.empty()) continue;
            Function &function = create<Function>(&module.functions[name]);
            function.module = find<Module>(*handle), function.name = name;
        }
}

void unload_module(void *handle) {
    for (auto &[name, function] : find<Module>(handle)->functions) destroy<Function>(function);
    destroy<Module>(handle);
}

void *function_of(void *module, const char *name) {
    auto &functions = find<Module>(module)->functions;
    if (!functions.count(name)) throw not_found;
    auto function = find<Function>(functions[name]);
    if (!function->code) {
        lock.unlock();  // the callback is Python, whose garbage collector may call the driver
        auto code = host_kernel(function->module->image.data(), name, model_of(function->device).architecture);
        lock.lock();
        require(function->code = code, "the kernel could not be built for the CPU", not_found);
    }
    return functions[name];
}

Work launching(void *handle, Index grid, Index block, unsigned shared, void **arguments, void **extra) {
    const HostKernel *code = find<Function>(handle)->code;
    require(code && !extra && block.y == 1 && block.z == 1, "this kind of launch is not emulated");
    require(shared <= find<Function>(handle)->most_dynamic_bytes, "more dynamic shared memory than the kernel may have");
    HostKernel sized = *code;
    if (sized.is_dynamic) sized.shared_end = sized.shared_start + shared;
    require(grid.x && grid.y && grid.z && block.x && block.x <= MOST_THREADS, "an empty grid, or too many threads");
    require(arguments || !code->parameter_count, "no arguments");
    check_grid(grid, block.x);
    std::vector<std::string> values;
    for (size_t at = 0; at < code->parameter_count; at++)
        values.emplace_back((char *)arguments[at], code->parameter_sizes[at]);
    return [=]() mutable {
        std::vector<void *> pointers;
        for (auto &value : values) pointers.push_back(value.data());
        auto function = find<Function>(handle);
        auto fault = run_grid(sized, grid, block.x, model_of(function->device).warp, pointers.data(), is_device_memory);
        require(!fault, function->name + ": " + (fault ? fault : ""), faulted);
    };
}

// Streams and events

struct Stream : Object {
    std::deque<Work> pending;

    void step() {
        Work work = std::move(pending.front());
        pending.pop_front();
        try {
            work();
        } catch (Status) {
            // A real context is lost for good. This one empties the stream, so that the next test can go on.
            while (!pending.empty()) step();
            throw;
        }
    }
};

struct Event : Object {
    std::shared_ptr<Stream> stream;
    std::shared_ptr<double> milliseconds;  // negative until the stream gets there

    bool done() {
        require(bool(stream), "an event that was never recorded", invalid_handle);
        return *milliseconds >= 0;
    }
    void wait() {
        while (!done()) stream->step();
    }
};

void submit(void *stream, Work work) { find<Stream>(stream)->pending.push_back(std::move(work)); }

void synchronize() {
    int device = current_device();
    for (auto &[handle, object] : objects)
        if (auto stream = dynamic_cast<Stream *>(object.get()); stream && stream->device == device)
            while (!stream->pending.empty()) stream->step();
}

void destroy_stream(void *handle) {
    // A command lies between two events, and one that was refused leaves just the first.
    require(find<Stream>(handle)->pending.size() <= 1, "destroying a stream that has work");
    destroy<Stream>(handle);
}

void record_event(void *handle, void *stream) {
    auto event = find<Event>(handle);
    event->stream = find<Stream>(stream), event->milliseconds = std::make_shared<double>(-1);
    submit(stream, [time = event->milliseconds] {
        *time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
    });
}

void query_event(void *handle) {
    auto event = find<Event>(handle);
    if (event->done()) return;
    event->stream->step();  // so that polling gets there in the end
    throw not_ready;
}

float milliseconds_between(void *start, void *end) {
    require(find<Event>(start)->done() && find<Event>(end)->done(), "the time of an event to come", not_ready);
    return *find<Event>(end)->milliseconds - *find<Event>(start)->milliseconds;
}

// Graphs

struct Graph : Object {
    struct Node { Work work; std::vector<size_t> after; };
    std::vector<Node> nodes;
};

struct Executable : Object { std::vector<Work> steps; };

template <class Node> void add_node(Node *node, void *handle, const Node *after, size_t count, Work work) {
    auto &nodes = find<Graph>(handle)->nodes;
    uintptr_t first = (uintptr_t)handle << 24;
    std::vector<size_t> earlier;
    require(node && bool(after) == bool(count), "a node's dependencies do not match their count");
    for (size_t at = 0; at < count; at++) {
        earlier.push_back((uintptr_t)after[at] - first);
        require(earlier.back() < nodes.size(), "a dependency that is not in the graph");
    }
    *node = (Node)(first + nodes.size());
    nodes.push_back({std::move(work), earlier});
}

// The last node goes as early as its dependencies allow, so that a missing one shows.
template <class Handle> void instantiate(Handle *handle, void *graph) {
    auto &nodes = find<Graph>(graph)->nodes;
    auto &steps = create<Executable>(handle).steps;
    std::vector<bool> placed(nodes.size());
    std::function<void(size_t)> place = [&](size_t at) {
        if (placed[at]) return;
        for (size_t earlier : nodes[at].after) place(earlier);
        placed[at] = true, steps.push_back(nodes[at].work);
    };
    for (size_t at = nodes.size(); at--;) place(at);
}

void launch_executable(void *handle, void *stream) {
    find<Executable>(handle);
    submit(stream, [=] {
        for (Work &step : find<Executable>(handle)->steps) step();
    });
}

}  // namespace

// For the tests.
extern "C" {
void set_host_kernel(decltype(host_kernel) callback) { host_kernel = callback; }

size_t count_live() {
    std::lock_guard guard(lock);
    return objects.size() + allocations.size();
}

void take_complaints(char *text, size_t room) {
    std::lock_guard guard(lock);
    snprintf(text, room, "%s", complaints.c_str());
    complaints.clear();
}
}
