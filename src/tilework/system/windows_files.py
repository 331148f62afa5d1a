"""The files' part of `host` on Windows. `posix` says what each function promises."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from ctypes import byref, c_int64, c_uint32, c_void_p
from pathlib import Path

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_kernel32, _advapi32 = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_kernel32.CreateFileW.restype = c_void_p
_GENERIC_READ, _GENERIC_WRITE, _READ_ATTRIBUTES, _SHARE_ALL = 0x8000_0000, 0x4000_0000, 0x80, 7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_ERROR_HANDLE_EOF = 38
_LARGEST_READ = 0x7FFF_F000
_TICKS_TO_1970 = 116_444_736_000_000_000  # of 100 ns, from 1601

_THIS_PROCESS = c_void_p(-1)
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_OWNER_INFORMATION, _DACL_INFORMATION = 1, 4
_DACL_PRESENT_PROTECTED_AND_RELATIVE = 0x9004
_ACCESS_ALLOWED, _ACCESS_DENIED = 0, 1
_FILE_ALL_ACCESS, _FILE_GENERIC_READ = 0x1F_01FF, 0x12_0089
_MAY_CHANGE = 0x500C_0006  # generic write and all; write the owner and the DACL; write and append data


def _sid(authority: int, *parts: int) -> bytes:
    return struct.pack(f"<BB5xB{len(parts)}I", 1, len(parts), authority, *parts)


_EVERYONE, _OWNER_RIGHTS, _SYSTEM, _ADMINISTRATORS = _sid(1, 0), _sid(3, 4), _sid(5, 18), _sid(5, 32, 544)


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_int64 * 2), ("offset", c_int64), ("event", c_void_p))


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("length", c_uint32), ("descriptor", ctypes.c_char_p), ("is_inherited", c_uint32))


def _check(succeeded: object, path: Path | None = None) -> None:
    if not succeeded:
        number = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(number), path and str(path), number)


def _open(path: Path, access: int, disposition: int, security: object = None) -> int:
    """Open a file as `os.open` does, but without keeping others from renaming or deleting it."""
    handle = _kernel32.CreateFileW(str(path), c_uint32(access), _SHARE_ALL, security, disposition, 0, None)
    _check(handle != c_void_p(-1).value, path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(descriptor))


def open_to_read(path: Path) -> int:
    return _open(path, _GENERIC_READ, _OPEN_EXISTING)


def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
    size, count, place = min(buffer.nbytes, _LARGEST_READ), c_uint32(), _Overlapped(offset=offset)
    memory = (ctypes.c_char * size).from_buffer(buffer)
    was_read = _kernel32.ReadFile(_handle(descriptor), memory, size, byref(count), byref(place))
    _check(was_read or ctypes.get_last_error() == _ERROR_HANDLE_EOF)
    return count.value


def change_time(path: Path) -> int:
    """Ask Windows when a file last changed. Python's `st_ctime` there is when it was created."""
    descriptor, times = _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING), (c_int64 * 5)()  # FILE_BASIC_INFO
    try:
        _check(_kernel32.GetFileInformationByHandleEx(_handle(descriptor), 0, times, ctypes.sizeof(times)), path)
    finally:
        os.close(descriptor)
    return (int(times[3] or times[2]) - _TICKS_TO_1970) * 100  # FAT has only the time of the last write


def replace(source: Path, target: Path) -> None:
    """Rename a file over another. One that is open, as a loaded model's is, must first be moved aside."""
    try:
        os.replace(source, target)
    except PermissionError:
        if not (target.is_file() and os.access(target, os.W_OK)):
            raise
        os.rename(target, aside := source.with_suffix(".old"))
        try:
            os.rename(source, target)
        except BaseException:
            os.rename(aside, target)
            raise
        with contextlib.suppress(OSError):
            aside.unlink()


def create_private(path: Path) -> int:
    security = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), _security_descriptor({}))
    return _open(path, _GENERIC_WRITE, _CREATE_NEW, byref(security))


def let_everyone_read(path: Path) -> None:
    """Let every user read a file. A folder is left alone, since opening a file by name checks only its own rights."""
    if not path.is_dir():
        rights = _security_descriptor({_EVERYONE: _FILE_GENERIC_READ})
        _check(_advapi32.SetFileSecurityW(str(path), _DACL_INFORMATION, rights), path)


def is_private(descriptor: int) -> bool:
    handle, wanted, size = _handle(descriptor), _OWNER_INFORMATION | _DACL_INFORMATION, c_uint32()
    _advapi32.GetKernelObjectSecurity(handle, wanted, None, 0, byref(size))
    security = ctypes.create_string_buffer(size.value)
    _check(_advapi32.GetKernelObjectSecurity(handle, wanted, security, size, byref(size)))
    return set(_writers(security.raw)) <= {_user(), _SYSTEM, _ADMINISTRATORS, _OWNER_RIGHTS}


def _writers(security: bytes) -> Iterator[bytes]:
    """Yield the SIDs that a self-relative SECURITY_DESCRIPTOR lets change a file. Its owner always may."""
    owner, dacl = struct.unpack_from("<4xI8xI", security)
    if not (owner and dacl):
        yield _EVERYONE
        return
    yield _sid_at(security, owner)
    (count,), at = struct.unpack_from("<4xH", security, dacl), dacl + 8
    for _ in range(count):
        kind, size, rights = struct.unpack_from("<BxHI", security, at)
        if kind != _ACCESS_DENIED and rights & _MAY_CHANGE:
            yield _sid_at(security, at + 8) if kind == _ACCESS_ALLOWED else _EVERYONE
        at += size


def _security_descriptor(others: dict[bytes, int]) -> bytes:
    """Make a descriptor that gives this user and the administrators every right, and these others theirs."""
    grants = dict.fromkeys([_user(), _SYSTEM, _ADMINISTRATORS], _FILE_ALL_ACCESS) | others
    entries = b"".join(struct.pack("<BxHI", _ACCESS_ALLOWED, 8 + len(x), rights) + x for x, rights in grants.items())
    header = struct.pack("<BxH12xI", 1, _DACL_PRESENT_PROTECTED_AND_RELATIVE, 20)
    return header + struct.pack("<BxHH2x", 2, 8 + len(entries), len(grants)) + entries


def _sid_at(data: bytes, at: int) -> bytes:
    return data[at : at + 8 + 4 * data[at + 1]]


@functools.cache
def _user() -> bytes:
    token, user = c_void_p(), ctypes.create_string_buffer(256)
    _check(_advapi32.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        _check(_advapi32.GetTokenInformation(token, _TOKEN_USER, user, len(user), byref(c_uint32())))
    finally:
        _kernel32.CloseHandle(token)
    return _sid_at(user.raw, struct.unpack_from("<Q", user)[0] - ctypes.addressof(user))
