"""Ranks the alternatives that selectors offer by measuring them."""
