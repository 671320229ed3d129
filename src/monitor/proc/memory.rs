//! Another process's memory, read-only.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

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

/// What matters of `/proc/PID/maps`.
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
    pub fn parse(maps: &[u8]) -> Self {
        let mut map = Self::default();
        for line in maps.split(|&byte| byte == b'\n') {
            map.add(line);
        }
        map
    }

    fn add(&mut self, line: &[u8]) -> Option<()> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let (permissions, offset, path) =
            (fields.next()?, fields.next()?, fields.nth(2).unwrap_or_default().trim_ascii());
        if !matches!(permissions, [b'r', _, _, b'p']) || path.starts_with(b"/dev/") || path.starts_with(b"[v")
        {
            return None;
        }
        if path.starts_with(b"/") && offset.iter().all(|&digit| digit == b'0') {
            // A library that was upgraded or deleted is still whole in memory.
            let name =
                path.strip_suffix(b" (deleted)").unwrap_or(path).rsplit(|&byte| byte == b'/').next()?;
            self.executable.get_or_insert(range.start);
            if name.starts_with(b"libc10_cuda") {
                self.allocators.push(range.start);
            } else if name.starts_with(b"libc.so") || name.starts_with(b"libc-2.") {
                self.libc.get_or_insert(range.start);
            }
        }
        match self.plain.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.plain.push(range),
        }
        Some(())
    }

    fn readable_from(&self, address: u64) -> u64 {
        let range = self.plain.get(self.plain.partition_point(|range| range.end <= address));
        range.filter(|range| range.contains(&address)).map_or(0, |range| range.end - address)
    }
}

/// `/proc/PID/mem`, opened for reading. The process is neither stopped nor traced.
pub struct Process<'a> {
    file: File,
    map: &'a Map,
}

impl<'a> Process<'a> {
    pub fn open(directory: &str, map: &'a Map) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("{directory}/mem"))?, map })
    }
}

impl Memory for Process<'_> {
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
        let map = Map::parse(
            b"1000-2000 r--p 00000000 08:01 5    /my env/libc10_cuda.so (deleted)\n2000-3000 rw-p 00000000 00:00 0 \n\
              3000-4000 rw-s 00000000 00:05 9    /memfd:x\n4000-5000 rw-p 00000000 00:05 9    /dev/nvidia-uvm\n\
              5000-6000 ---p 00000000 00:00 0 \nnonsense",
        );
        assert_eq!(map.allocators, [0x1000]);
        assert_eq!(
            [0xfff, 0x1800, 0x3000, 0x4000, 0x5000].map(|at| map.readable_from(at)),
            [0, 0x1800, 0, 0, 0]
        );
    }
}
