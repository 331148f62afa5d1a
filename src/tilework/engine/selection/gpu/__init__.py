"""Kernel choice for the operators that have a GPU kernel of their own."""
