"""Services of the host process: fork safety, bounded caches, memory limits, saving files, and progress reports."""
