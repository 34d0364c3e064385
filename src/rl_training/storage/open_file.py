"""A file that stays readable after it is replaced or deleted, from any thread or forked process."""

import os
import sys
import threading
import weakref
from pathlib import Path

from rl_training.errors import CheckpointError

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 7, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE
    _create_file.argtypes = (
        *(wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID),
        *(wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE),
    )
    _SEEKING = threading.Lock()

    def _open(path: Path, flags: int) -> int:
        """A file that Python opens cannot be renamed or deleted until it is closed."""
        handle = _create_file(
            str(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None
        )
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, flags)

    def _read_at(descriptor: int, size: int, offset: int) -> bytes:
        with _SEEKING:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

else:
    _open, _read_at = os.open, os.pread  # forked processes would share a position in the file


class OpenFile:
    """It closes when it is dropped."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, open(path, "rb", 0, opener=_open)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size, self._written_at = self._size_and_time()

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only where the file ends."""
        data = b""
        try:
            while len(data) < size:
                part = _read_at(self._file.fileno(), size - len(data), offset + len(data))
                if not part:
                    break
                data += part
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error
        return data

    def was_overwritten(self) -> bool:
        """Whether its bytes were written to, as by `cp`, since it was opened."""
        return self._size_and_time() != (self.size, self._written_at)
