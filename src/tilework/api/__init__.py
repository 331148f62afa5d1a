"""The entry points. They turn arguments into options, and take each plan from the cache or from the compiler."""
