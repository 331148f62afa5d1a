"""Looks inside a compile and a run, for `tilework inspect` and `tilework verify`."""
