"""A filter of the system calls that would get round the limits, or that no task needs."""

import errno
import struct

# Each call's number on x86-64 and on 64-bit Arm.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CLONE, _PRLIMIT = (56, 220), (302, 261)
_MISSING = {
    # Memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    # A new user namespace could mount a disk of any size. The C library falls back to `clone`.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Parts of the kernel that namespaces do not divide.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_CLONE_NEWUSER, _X32 = 0x10000000, 0x40000000


def program(machine: str) -> bytes | None:
    """Classic BPF; None for a processor whose calls are not listed."""
    if machine not in _MACHINES:
        return None
    column, architecture = _MACHINES[machine]
    missing = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    # An instruction is an operation, how many to skip if true and if false, and an operand.
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), missing]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32), missing]
    for numbers in _MISSING.values():
        code += [(_IF_EQUAL, 0, 1, numbers[column]), missing]
    # `prlimit` on another process could starve the guest, and so get a lost episode masked.
    for numbers, bits in ((_CLONE, _CLONE_NEWUSER), (_PRLIMIT, 0xFFFFFFFF)):
        code += [
            (_IF_EQUAL, 0, 4, numbers[column]),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_IF_ANY_BIT, 0, 1, bits),
            (_RETURN, 0, 0, _FAIL | errno.EPERM),
            (_RETURN, 0, 0, _ALLOW),
        ]
    code.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)
