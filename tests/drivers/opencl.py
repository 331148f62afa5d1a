"""The first OpenCL device, which without a GPU is the driver for the CPU that the toolchains have."""

import functools

import toolchains
from tilework import DeviceError, runtime
from tilework.backends.level_zero import ocloc

SOURCE = """
kernel void add(global const float *x, global const float *y, global float *out, int n) {
    long i = get_global_id(0);
    if (i < n) out[i] = x[i] + y[i];
}

kernel void scale(global float *x, float factor, long n) {
    long i = get_global_id(0);
    if (i < n) x[i] *= factor;
}

kernel void place(global int *out) {
    int x = get_group_id(0), y = get_group_id(1), z = get_group_id(2);
    if (get_local_id(0) == 0) out[(z * get_num_groups(1) + y) * get_num_groups(0) + x] = x + 10 * y + 100 * z;
}
"""
BROKEN_SOURCE = "kernel void broken(global float *x) { x[0] = undefined_name; }"
CALLER = """
float doubled(float x);
kernel void twice(global float *x) { x[get_global_id(0)] = doubled(x[get_global_id(0)]); }
"""
CALLEE = "float doubled(float x) { return x + x; }"


def device():
    try:
        return runtime.device("opencl")
    except DeviceError as error:
        toolchains.missing(str(error))


@functools.cache
def il():
    toolchains.x86_only("ocloc")
    toolchains.require("ocloc")
    return ocloc.to_spirv(SOURCE).code
