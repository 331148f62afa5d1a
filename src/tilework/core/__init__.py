"""Element types, symbolic sizes, source locations, errors and target descriptions."""
