"""Puts one request to a job's mailbox, as `docs/channel.md` describes, and prints the reply: ask.py PID KIND"""

import json
import os
import struct
import sys
import time
import zlib

_REQUEST, _REPLY = 64, 256 << 10


def ask(pid, kind):
    paths = (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
    channel = os.open(next(path for path in paths if "memfd:vramscope " in os.path.realpath(path)), os.O_RDWR)
    number = time.time_ns()
    request = struct.pack("<QQII", number, int(time.time() * 1000) + 10_000, kind, 0)
    os.pwrite(channel, struct.pack("<II", len(request), zlib.crc32(request)) + request, _REQUEST)
    while True:
        length, checksum = struct.unpack("<II", os.pread(channel, 8, _REPLY))
        reply = os.pread(channel, length, _REPLY + 8)
        if (
            zlib.crc32(reply) == checksum
            and reply[:8] == request[:8]
            and "working" not in json.loads(reply[8:])
        ):
            return reply[8:].decode()
        time.sleep(0.02)


if __name__ == "__main__":
    print(ask(*map(int, sys.argv[1:])))
