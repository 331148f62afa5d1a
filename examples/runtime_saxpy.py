"""Build a kernel in a device's own language, record its launch once, and replay it.

python examples/runtime_saxpy.py [DEVICE]
"""

import sys

import numpy as np

from tilework import runtime

# y = a * x + y, in each dialect.
CUDA = """
extern "C" __global__ void saxpy(float a, const float *x, float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] += a * x[i];
}
"""
OPENCL = """
kernel void saxpy(float a, global const float *x, global float *y) {
    int i = get_global_id(0);
    y[i] += a * x[i];
}
"""
LLVM = """
define void @saxpy(ptr %place, float %a, ptr %x, ptr %y) {
  %i = load i64, ptr %place
  %x.at = getelementptr float, ptr %x, i64 %i
  %y.at = getelementptr float, ptr %y, i64 %i
  %x.i = load float, ptr %x.at
  %y.i = load float, ptr %y.at
  %product = fmul float %a, %x.i
  %sum = fadd float %product, %y.i
  store float %sum, ptr %y.at
  ret void
}
"""
SOURCES = {"cuda": CUDA, "hip": CUDA, "opencl": OPENCL, "llvm": LLVM}


def main(device: runtime.Device) -> None:
    kernel = runtime.Program.from_source(device, SOURCES[device.limits.dialect]).build().kernel("saxpy")
    threads = min(64, kernel.max_threads)
    x, y = np.arange(4096, dtype=np.float32), np.ones(4096, np.float32)

    with device.queue() as queue, device.allocate(x.nbytes) as x_buffer, device.allocate(y.nbytes) as y_buffer:
        commands = runtime.CommandList(device)
        commands.launch(kernel, len(x) // threads, [np.float32(2), x_buffer, y_buffer], threads)

        queue.write(x_buffer, x)
        queue.write(y_buffer, y)
        for _ in range(3):
            event = queue.submit(commands)
        queue.read(y_buffer, y).wait()

    print(f"y = {y[:4]} ... on {device.name}; the last launch took {(event.end_ns - event.start_ns) / 1000:.1f} us")


if __name__ == "__main__":
    main(runtime.device(sys.argv[1] if len(sys.argv) > 1 else "auto"))
