"""The operator library, written in the tile language.

A kernel's arrays may be expressions: the engine fuses by passing an input whose load computes a prologue, and an `out`
whose store applies an epilogue. So `out` is never read, and each of its elements is stored once.
"""
