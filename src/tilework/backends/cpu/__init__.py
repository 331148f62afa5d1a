"""The CPU back end: tile IR to explicit vectors in LLVM IR, and the thread pool that runs them."""
