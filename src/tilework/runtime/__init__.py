"""Devices, their memory, programs and queues."""
