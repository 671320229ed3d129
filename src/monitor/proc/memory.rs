//! Another process's memory, read-only.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};

pub const MAPS_LIMIT: usize = 32 << 20;

pub trait Memory {
    /// Fills as much of `bytes` as is readable from `address` on, and returns how much that was.
    fn read(&self, address: u64, bytes: &mut [u8]) -> usize;

    fn bytes(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let filled = self.read(address, &mut bytes);
        bytes.truncate(filled);
        bytes
    }

    /// Up to `count` words.
    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        self.bytes(address, 8 * count).as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.words(address, 1).first().copied()
    }

    /// A C string of fewer than `limit` bytes.
    fn string(&self, address: u64, limit: usize) -> Option<String> {
        Some(
            std::ffi::CStr::from_bytes_until_nul(&self.bytes(address, limit))
                .ok()?
                .to_string_lossy()
                .into_owned(),
        )
    }
}

/// The mappings of the process that has this `directory` in `/proc`. It can block on that process's memory lock.
pub fn mappings(directory: &str) -> io::Result<Vec<MemoryMap>> {
    read_maps(&format!("{directory}/maps"))
}

/// From a `maps` or `smaps` file.
pub(super) fn read_maps(path: &str) -> io::Result<Vec<MemoryMap>> {
    let mut maps = Vec::with_capacity(64 << 10);
    File::open(path)?.take(MAPS_LIMIT as u64).read_to_end(&mut maps)?;
    parse_maps(&maps)
}

fn parse_maps(maps: &[u8]) -> io::Result<Vec<MemoryMap>> {
    // The parser rejects a line that was cut short or is not UTF-8, and panics on a file with a name such as `/SYSV`.
    let lines = &maps[..maps.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)];
    let text = String::from_utf8_lossy(lines).replace("/SYSV", "/sysv");
    Ok(MemoryMaps::from_buf_read(text.as_bytes()).map_err(io::Error::other)?.0)
}

/// The name of the mapped file. That of a library which was upgraded or deleted ends in ` (deleted)`.
pub fn file_name(mapping: &MemoryMap) -> Option<&str> {
    let MMapPath::Path(path) = &mapping.pathname else { return None };
    Some(path.to_str()?.rsplit_once('/')?.1)
}

/// What peeking and attaching keep of a process's mappings.
#[derive(Clone, Debug, Default)]
pub struct Map {
    /// Ordinary private memory, in order. A stray pointer must never lead a read into a device's
    /// mapping, where reading may have effects.
    plain: Vec<Range<u64>>,
    /// Where each copy of PyTorch's allocator library starts.
    pub allocators: Vec<u64>,
    /// The first file that is mapped, which is the executable.
    pub executable: Option<u64>,
    pub libc: Option<u64>,
}

impl Map {
    pub fn new(mappings: &[MemoryMap]) -> Self {
        let is_plain = |mapping: &&MemoryMap| match &mapping.pathname {
            _ if !mapping.perms.contains(MMPermissions::READ | MMPermissions::PRIVATE) => false,
            MMapPath::Path(path) => !path.as_os_str().as_encoded_bytes().starts_with(b"/dev/"),
            // The kernel has more pages of its own, such as `[vvar_vclock]`.
            MMapPath::Other(name) => !name.starts_with('v'),
            other => !matches!(other, MMapPath::Vdso | MMapPath::Vvar | MMapPath::Vsyscall),
        };
        let mut map = Self::default();
        for mapping @ &MemoryMap { address: (start, end), offset, .. } in mappings.iter().filter(is_plain) {
            if offset == 0
                && let Some(name) = file_name(mapping)
            {
                map.executable.get_or_insert(start);
                if name.starts_with("libc10_cuda") {
                    map.allocators.push(start);
                } else if name.starts_with("libc.so") || name.starts_with("libc-2.") {
                    map.libc.get_or_insert(start);
                }
            }
            match map.plain.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => map.plain.push(start..end),
            }
        }
        map
    }

    fn readable_from(&self, address: u64) -> u64 {
        let range = self.plain.get(self.plain.partition_point(|range| range.end <= address));
        range.filter(|range| range.contains(&address)).map_or(0, |range| range.end - address)
    }
}

/// `/proc/PID/mem`, opened for reading. The process is neither stopped nor traced.
pub struct ProcessMemory<'a> {
    file: File,
    map: &'a Map,
}

impl<'a> ProcessMemory<'a> {
    pub fn open(directory: &str, map: &'a Map) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("{directory}/mem"))?, map })
    }
}

impl Memory for ProcessMemory<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        match self.map.readable_from(address).min(bytes.len() as u64) as usize {
            0 => 0,
            length => self.file.read_at(&mut bytes[..length], address).unwrap_or(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_and_shared_mappings_are_never_readable() {
        let mappings = parse_maps(
            b"1000-2000 r--p 00000000 08:01 5    /my env/libc10_cuda.so (deleted)\n2000-3000 rw-p 00000000 00:00 0 \n\
              3000-4000 rw-s 00000000 00:05 9    /memfd:x\n4000-5000 rw-p 00000000 00:05 9    /dev/nvidia-uvm\n\
              5000-6000 ---p 00000000 00:00 0 \nnonsense",
        );
        let map = Map::new(&mappings.unwrap());
        assert_eq!(map.allocators, [0x1000]);
        assert_eq!(
            [0xfff, 0x1800, 0x3000, 0x4000, 0x5000].map(|at| map.readable_from(at)),
            [0, 0x1800, 0, 0, 0]
        );
    }

    #[test]
    fn no_name_of_a_mapped_file_hides_the_other_mappings() {
        let names: [&[u8]; 5] = [b"/SYSV", b"/SYSV-not-a-key", b"/data/\xff", b"[anon:x]", b"[vvar_vclock]"];
        for (name, readable) in names.into_iter().zip([0x2000, 0x2000, 0x2000, 0x2000, 0]) {
            let library = b"\n2000-3000 r--p 00000000 08:01 5    /lib/libc10_cuda.so\n";
            let map = Map::new(
                &parse_maps(&[b"1000-2000 r--p 00000000 08:01 4    ", name, library].concat()).unwrap(),
            );
            assert_eq!((map.readable_from(0x1000), map.allocators), (readable, vec![0x2000]));
        }
    }
}
