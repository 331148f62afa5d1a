"""A device of each kind for the tests, and the kernels that the runtime's contract is tested with.

`drivers.<kind>` has:

- `device() -> Device`: the same one on every call. It calls `toolchains.require` for what it needs.
- `SOURCE: str`, with exactly these kernels. `i` is the thread's index in the whole grid, along the first axis:
    - `add(const float *x, const float *y, float *out, int32 n)`: `out[i] = x[i] + y[i]` where `i < n`.
    - `scale(float *x, float factor, int64 n)`: `x[i] *= factor` where `i < n`.
    - `place(int32 *out)`: the first thread of the work group (x, y, z) stores `x + 10 * y + 100 * z` in
      `out[(z * groups_y + y) * groups_x + x]`.
- `BROKEN_SOURCE: str`, which fails to build with the word `undefined_name` in the log.
- `il() -> bytes`: SOURCE as the device's intermediate language, if "il" is among its features.
- `CALLER` and `CALLEE: str`, if "link" is among them. The caller has a kernel `twice(float *x)`, which sets
  `x[i] = doubled(x[i])`, and the callee defines `doubled`.
- `complaints() -> list[str]`, optionally: the misuses that a test driver has seen since the last call.

On every device but the CPU the kernels run in work groups of 1 and of 32 threads.
"""
