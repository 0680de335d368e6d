"""System calls that a command is refused, because namespaces do not contain them."""

import errno
import platform
import struct

# The host's keyrings, memory that no process maps and so none is charged for, and the kernel's
# riskiest interfaces. Each has its number on x86-64 and on Arm.
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "syslog": (103, 116),
}
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_X32 = 0x40000000  # the same calls again, under other numbers
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _NOT_IMPLEMENTED = 0x7FFF0000, 0x00050000 | errno.ENOSYS  # programs have a fallback for it
_NUMBER, _ARCHITECTURE = 0, 4  # offsets in the kernel's seccomp_data


def program() -> bytes:
    """In classic BPF. A test is (code, steps to skip if true, if false, operand)."""
    machine = platform.machine()
    numbers = [pair[list(ARCHITECTURES).index(machine)] for pair in _REFUSED.values()]
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, len(numbers) + 3, ARCHITECTURES[machine]),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, len(numbers) + 1, 0, _X32),
        *((_IF_EQUAL, len(numbers) - place, 0, number) for place, number in enumerate(numbers)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOT_IMPLEMENTED),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
