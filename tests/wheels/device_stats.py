"""The layout of PyTorch's `DeviceStats`, from a release's own headers.

peek finds the counters by their invariants, so this shares no assumption with it.
`device_stats.py RELEASE` prints the offsets.
"""

import re
import sys
from pathlib import Path

SIZES = {"int64_t": 8, "Stat": 32, "StatArray": 96, "ska::flat_hash_map": 32}


def offsets(release):
    headers = "".join(path.read_text() for path in Path(release).glob("*.h"))
    body = re.search(r"^struct DeviceStats \{(.*?)^\};", headers, re.S | re.M).group(1)
    found, offset = {}, 0
    for field in re.sub(r"//.*|<.*>", "", body).split(";")[:-1]:
        kind, name = field.split()[:2]
        found[name] = offset
        offset += SIZES[kind]
    return found


if __name__ == "__main__":
    for name, offset in offsets(sys.argv[1]).items():
        print(offset, name)
