"""Kernel choice for the operators that have a CPU kernel of their own."""
