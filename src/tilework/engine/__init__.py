"""From an optimized graph to a plan of kernel launches, and the `Model` that runs it."""
