"""The operator library, written in the tile language.

A kernel's arrays may be lazy expressions: the compiler fuses by passing an input whose load computes a prologue, and an
`out` whose store applies an epilogue. So `out` is never read, and each of its elements is stored once. The kernels that
work in place, `scatter` and `top`, get no epilogue, and read their result through a second argument.

A kernel and all that it refers to can be copied into one file. So a module here imports only the standard library,
`jit`, the public names of `tilework.language`, and names from other modules here. Modules that one kernel draws from
never define the same name.
"""
