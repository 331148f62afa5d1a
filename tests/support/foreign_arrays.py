"""A stand-in for another library's arrays on a GPU."""

from types import SimpleNamespace

import numpy as np

from tilework.backends.gpu import dlpack


class Foreign:
    """Another library's array, whose contents are still on their way until a consumer names its stream."""

    def __init__(self, device, whole, view=lambda x: x):
        self._buffer, self._queue = device.allocate(whole.nbytes), device.queue()
        self._queue.write(self._buffer, whole)
        # NumPy lays the array out and makes the capsule. It never reads the elements.
        interface = whole.__array_interface__ | {"data": (self._buffer.address, False)}
        self._layout = view(np.asarray(SimpleNamespace(__array_interface__=interface)))
        self._place = dlpack.DEVICE_TYPES[device.kind], int(device.name.partition(":")[2])
        self.dtype, self.streams = whole.dtype, []

    def __dlpack_device__(self):
        return self._place

    def __dlpack__(self, *, stream=None):
        if stream is not None and stream != -1:
            self.streams.append(stream)
            self._queue.finish()
        tensor = dlpack._tensor_in(capsule := self._layout.__dlpack__())
        tensor.device_type, tensor.device_id = self._place
        tensor.data, tensor.byte_offset = self._buffer.address, tensor.data + tensor.byte_offset - self._buffer.address
        return capsule
