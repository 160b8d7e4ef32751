"""Query which pages of a file are resident with mincore(2). No page is touched."""

import ctypes
import mmap
import os
import weakref

from formatbench.errors import UnsupportedError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def count_cached_pages(descriptor: int, page_count: int) -> int:
    size = page_count * mmap.PAGESIZE
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    flags = ctypes.create_string_buffer(page_count)
    failed = _libc.mincore(address, size, flags)
    _libc.munmap(address, size)
    if failed:
        raise UnsupportedError("this filesystem does not report its cached pages; pass --dir on another disk")
    return flags.raw.translate(bytes([0, 1]) * 128).count(1)


def is_reliable_for(path: str) -> bool:
    """Linux reports every page as cached to a user who neither owns `path` nor may write to it."""
    return os.stat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)


class MappedPages:
    """Queries single pages of a long-lived mapping. Unlike `mmap.mmap`, it holds no second descriptor."""

    def __init__(self, descriptor: int, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        # If mmap fails, every query fails too, and no page counts as cached.
        self._address = _libc.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        weakref.finalize(self, _libc.munmap, self._address, size_bytes)
        self._flag = ctypes.create_string_buffer(1)

    def is_cached(self, offset: int) -> bool:
        page_address = self._address + offset - offset % mmap.PAGESIZE
        if offset >= self._size_bytes or _libc.mincore(page_address, 1, self._flag):
            return False
        return bool(self._flag.raw[0] & 1)
