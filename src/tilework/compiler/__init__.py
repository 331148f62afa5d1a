"""Graph to plan. `pipeline.py` calls each stage in order."""
