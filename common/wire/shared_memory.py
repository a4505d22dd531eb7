"""Shared memory through which an actor on the learner's machine passes large arrays, without compression or encryption.

It is an anonymous file that `vsmm train` creates for each actor, so no other process can open it and none outlives the
run. An actor overwrites it only for a later request, and the learner copies the arrays out before it sends one.
"""

import ctypes
import os
import uuid
from typing import NamedTuple

import numpy as np

MFD_CLOEXEC = 1


class SharedMemory(NamedTuple):
    name: str  # random, so that a remote actor cannot refer to it
    fd: int

    @staticmethod
    def create() -> "SharedMemory":
        # Portable builds of Python lack os.memfd_create.
        if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"vsmm-segment", MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return SharedMemory(uuid.uuid4().hex, fd)

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self.fd, data, offset)
            data, offset = data[count:], offset + count

    def read(self, size: int, offset: int) -> np.ndarray:
        array, position = np.empty(size, np.uint8), 0
        while position < size:
            if not (count := os.preadv(self.fd, [array.data[position:]], offset + position)):
                raise ValueError("an array extends past the end of its shared memory")
            position += count
        return array
