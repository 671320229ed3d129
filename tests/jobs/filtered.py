"""Seccomp filters for jobs. As a script, `filtered.py RULES COMMAND...` becomes the command under one. Only x86-64."""

import ctypes
import os
import struct
import sys

KILL, KILL_THREAD, TRAP, FAIL, SUCCEED, ALLOW = 0x80000000, 0, 0x30000, 0x50001, 0x50000, 0x7FFF0000
RT_SIGRETURN, FLOCK, SIGALTSTACK, PRCTL = 15, 73, 131, 157
REBOOT, RESTART_SYSCALL, MEMFD_CREATE = 169, 219, 319
# As in Docker's and podman's profiles: reboot, mount, kexec_load and keyctl fail, and clone3 is said not to exist.
CONTAINER = {REBOOT: FAIL, 165: FAIL, 246: FAIL, 250: FAIL, 435: 0x50000 | 38}


def install(rules, every_thread=True):
    """`rules` gives the action for each system call that is not simply allowed."""
    steps = [(0x20, 0, 0, 0)]
    for number, action in rules.items():
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, action)]
    steps.append((0x06, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.syscall(317, 1, int(every_thread), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    install(eval(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
