"""What every layer shares: element types, symbolic sizes, source locations, errors, options and machine records."""
