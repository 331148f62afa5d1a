"""Models that are not one plan: control flow, host operators, and sizes that depend on data."""
