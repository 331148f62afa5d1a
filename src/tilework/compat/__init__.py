"""Tilework behind the interfaces of other tools."""
