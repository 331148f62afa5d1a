"""What every back end provides, how one is found by name, and the disk cache."""

from tilework.runtime.device import Buffer, CommandList, Device, Failure, Program, find_device

__all__ = ["Buffer", "CommandList", "Device", "Failure", "Program", "find_device"]
