"""Takes the allocator's libraries out of a PyTorch wheel.

`fetch.py VERSION CACHE` fills CACHE/torch-VERSION, unless it is there, and prints its path.
"""

import html
import io
import re
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

# The libraries are the same for every Python, and these releases all have a wheel for this one.
PYTHON = "311"
PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", "manylinux_2_28_x86_64"]
# The headers give the layout of the allocator's own figures.
WANTED = re.compile(
    r"torch/lib/(libc10|libc10_cuda)\.so"
    r"|torch/include/c10/(cuda/CUDACachingAllocator|core/CachingDeviceAllocator)\.h"
)
TIMEOUT_S = 180


class RemoteFile(io.RawIOBase):
    """A file on a server, read in ranges: a wheel is hundreds of times the size of what we want."""

    def __init__(self, url):
        self.url = url
        self.position = 0
        with self._request(0, 0) as response:
            self.size = int(response.headers["Content-Range"].rpartition("/")[2])

    def _request(self, first, last):
        request = urllib.request.Request(self.url, headers={"Range": f"bytes={first}-{last}"})
        response = urllib.request.urlopen(request, timeout=TIMEOUT_S)
        if response.status != 206:
            response.close()
            raise OSError("the index does not serve ranges")
        return response

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=io.SEEK_SET):
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer):
        end = min(self.position + len(buffer), self.size)
        if end <= self.position:
            return 0
        with self._request(self.position, end - 1) as response:
            data = response.read()
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def wheel_url(version):
    # Only pip's own parser knows the outcome of its files, its variables and its default.
    from pip._internal.commands import create_command

    options, _ = create_command("download").parse_args([])
    with urllib.request.urlopen(options.index_url.rstrip("/") + "/torch/", timeout=TIMEOUT_S) as page:
        links = re.findall(r'href="([^"#]+)', page.read().decode())
    name = re.compile(rf"(^|/)torch-{re.escape(version)}-(\d+-)?cp3\d+-\w+-manylinux[\w.]*_x86_64\.whl$")
    matches = [link for link in map(html.unescape, links) if name.search(link)]
    if not matches:
        raise OSError("the index lists no such wheel")
    return urllib.parse.urljoin(page.url, max(matches, key=lambda link: f"-cp{PYTHON}-" in link))


def download(version, directory):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={PYTHON}", *(f"--platform={platform}" for platform in PLATFORMS)]
    subprocess.run([*command, f"--dest={directory}", f"torch=={version}"], check=True, stdout=sys.stderr)
    return next(directory.glob("*.whl"))


def extract(wheel, directory):
    with zipfile.ZipFile(wheel) as archive:
        for name in filter(WANTED.fullmatch, archive.namelist()):
            (directory / Path(name).name).write_bytes(archive.read(name))


def fetch(version, cache):
    release = cache / f"torch-{version}"
    if release.exists():
        return release
    cache.mkdir(parents=True, exist_ok=True)
    # Renamed into place when whole, so that an interrupted run leaves nothing that looks finished.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        try:
            extract(io.BufferedReader(RemoteFile(wheel_url(version)), 1 << 20), draft)
        except Exception as error:
            print(f"torch {version}: {error}; downloading the whole wheel", file=sys.stderr)
            extract(download(version, Path(scratch)), draft)
        if not (draft / "libc10_cuda.so").exists():
            sys.exit(f"torch {version}: the wheel has no libc10_cuda.so")
        draft.rename(release)
    return release


if __name__ == "__main__":
    print(fetch(sys.argv[1], Path(sys.argv[2]).resolve()))
