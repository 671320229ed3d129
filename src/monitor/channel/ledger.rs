//! The monitor's side of a job's ledger, whose byte layout is in `crate::channel::ledger`. It trusts none of it.
//!
//! The job changes its counts while they are read. The model checks their sum against the driver's figure.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::OFlags;
use uuid::Uuid;

use super::descriptor::open_memfd;
use super::view::View;
use crate::channel::ledger::{self as layout, Field, HEADER_FIELDS, LONGEST_STRING, Origin, PERIOD_MS, what};
use crate::channel::unix_ms;
use crate::monitor::sample::Process;
use crate::monitor::sample::ledger::{
    self as sample, Failure, Location, NoRoom, Sharing, Site, Waiting, What,
};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// Smaller sites lose their places, and so merge. Of those there are at most as many again.
const MOST_SITES: usize = 96;
const LONGEST_NAME: usize = 512;
/// No GPU holds this much, and below it no sum overflows.
const IMPOSSIBLE: u64 = 1 << 50;

/// An open ledger that its process wrote itself, and did not inherit.
pub struct Ledger<F = File> {
    file: F,
    descriptor: i32,
    header: [u64; HEADER_FIELDS],
}

/// One site's record, and the ledger's strings.
#[derive(Clone, Copy)]
struct Record<'a> {
    bytes: &'a [u8],
    strings: &'a [u8],
}

impl Ledger {
    pub fn open(process: &Process, descriptor: i32, access: OFlags) -> io::Result<Self> {
        let file = open_memfd(process, descriptor, &layout::NAME.to_string_lossy(), access)?;
        let ledger = Self { header: read_header(&file)?, file, descriptor };
        let is_own = ledger.get(Field::Magic) == layout::MAGIC
            && ledger.get(Field::Pid) == u64::from(process.inner_pid);
        if is_own {
            Ok(ledger)
        } else {
            Err(io::Error::other("it is another process's, or another release's"))
        }
    }

    /// The first of these descriptors that is the process's own ledger.
    pub fn among(process: &Process, descriptors: &[i32], access: OFlags) -> Option<Self> {
        descriptors.iter().take(4).find_map(|&descriptor| Self::open(process, descriptor, access).ok())
    }

    pub fn into_view(self, should_last: bool) -> Ledger<View> {
        Ledger { file: View::of(self.file, should_last), descriptor: self.descriptor, header: self.header }
    }
}

impl Ledger<View> {
    pub fn may_be_kept(&self) -> bool {
        self.file.may_be_kept()
    }

    /// As if it had just been opened.
    pub fn reopened(self) -> io::Result<Self> {
        Ok(Self { header: read_header(&self.file)?, ..self })
    }
}

impl<F: FileExt> Ledger<F> {
    fn get(&self, field: Field) -> u64 {
        self.header[field as usize]
    }

    fn bytes(&self, start: usize, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start as u64).map(|()| bytes)
    }

    pub fn is_sharing(&self) -> bool {
        self.get(Field::IsSharing) == 1
    }

    pub fn read(&self) -> io::Result<sample::Ledger> {
        let count = (self.get(Field::Sites) as usize).min(layout::MOST_SITES);
        let length = (self.get(Field::TextLength) as usize).min(layout::SIZE - layout::TEXT_AT);
        let table = self.bytes(layout::SITES_AT, count * size_of::<layout::Site>())?;
        let strings = self.bytes(layout::TEXT_AT, length)?;
        let records =
            table.chunks(size_of::<layout::Site>()).map(|bytes| Record { bytes, strings: &strings });
        let records = Vec::from_iter(records);

        let uuids = self.header[Field::Devices as usize..].as_chunks().0.iter();
        let uuids = uuids.map(|&[low, high]| u128::from(high) << 64 | u128::from(low));
        let mut devices =
            Vec::from_iter(uuids.map(|it| (it != 0).then(|| Uuid::from_u128_le(it).to_string().into())));
        let in_use = records.iter().map(|record| record.number(offset_of!(Origin, device)) as usize + 1);
        devices.truncate(
            in_use.chain(devices.iter().rposition(Option::is_some).map(|last| last + 1)).max().unwrap_or(0),
        );

        let failed =
            records.get(self.get(Field::FailedSite) as usize).filter(|_| self.get(Field::IsFailing) == 1);
        Ok(sample::Ledger {
            descriptor: self.descriptor,
            is_from_start: self.get(Field::IsFromStart) == 1,
            has_missed: self.get(Field::HasMissed) != 0,
            devices,
            sites: sites(&records, offset_of!(layout::Site, bytes)),
            failure: failed.map(|record| Failure {
                errors: self.get(Field::Errors),
                time_ms: self.get(Field::FailedMs),
                request: Site { bytes: Bytes(self.get(Field::FailedBytes)), ..record.site(true) },
                sites: sites(&records, offset_of!(layout::Site, bytes_at_failure)),
            }),
            sharing: self.is_sharing().then(|| self.sharing()).transpose()?,
        })
    }

    fn sharing(&self) -> io::Result<Sharing> {
        let (now, refused_ms, since_ms) =
            (unix_ms(), self.get(Field::RefusedMs), self.get(Field::WaitingSinceMs));
        let recent_ms = match (now / PERIOD_MS).wrapping_sub(self.get(Field::RecentPeriod)) {
            0 => self.get(Field::RecentWaitMs).saturating_add(self.get(Field::EarlierWaitMs)),
            1 => self.get(Field::RecentWaitMs),
            _ => 0,
        };
        let text = (refused_ms > 0).then(|| self.bytes(layout::NO_ROOM_AT, LONGEST_STRING)).transpose()?;
        Ok(Sharing {
            longest_wait_ms: self.get(Field::LongestWaitMs),
            rooms_made: self.get(Field::RoomsMade),
            rooms_refused: self.get(Field::RoomsRefused),
            waited_ms: self.get(Field::WaitedMs),
            recent_wait_percent: (recent_ms.saturating_mul(100) / (PERIOD_MS + now % PERIOD_MS)).min(100)
                as u32,
            waiting: (since_ms > 0).then(|| Waiting { since_ms, bytes: Bytes(self.get(Field::WantedBytes)) }),
            refusal: text
                .map(|text| NoRoom { time_ms: refused_ms, text: Text::from_bytes(until_zero(&text)) }),
        })
    }

    fn set(&self, field: Field, value: u64) -> io::Result<()> {
        self.file.write_all_at(&value.to_le_bytes(), 8 * field as u64)
    }

    fn set_string(&self, place: usize, text: &[u8]) -> io::Result<()> {
        self.file.write_all_at(&[&text[..text.len().min(LONGEST_STRING - 1)], &[0]].concat(), place as u64)
    }

    pub fn has_program(&self) -> bool {
        self.bytes(layout::PROGRAM_AT, 1).is_ok_and(|first| first != [0])
    }

    /// The executable that the job is to run for a report, or to have room made.
    pub fn set_program(&self, path: &[u8]) -> io::Result<()> {
        self.set_string(layout::PROGRAM_AT, path)
    }

    pub fn start_sharing(&self, longest_wait: Duration) -> io::Result<()> {
        self.set(Field::LongestWaitMs, longest_wait.as_millis() as u64)?;
        self.set(Field::IsSharing, 1)
    }

    pub fn note_refusal(&self, text: &str, most_to_be_had: Bytes) -> io::Result<()> {
        self.set_string(layout::NO_ROOM_AT, text.as_bytes())?;
        self.set(Field::MostToBeHad, most_to_be_had.0)?;
        self.set(Field::RefusedMs, unix_ms())
    }
}

fn read_header(file: &impl FileExt) -> io::Result<[u64; HEADER_FIELDS]> {
    let mut bytes = [[0; 8]; HEADER_FIELDS];
    file.read_exact_at(bytes.as_flattened_mut(), 0).map(|()| bytes.map(u64::from_le_bytes))
}

/// The sites that have bytes at this place in their records, largest first.
fn sites(records: &[Record], bytes_at: usize) -> Vec<Site> {
    let mut held = Vec::from_iter(records.iter().filter(|record| record.count(bytes_at) > 0));
    held.sort_by_key(|record| Reverse(record.count(bytes_at)));
    let (mut sites, mut merged) = (Vec::new(), BTreeMap::<_, Site>::new());
    for record in held {
        let site = Site { bytes: Bytes(record.count(bytes_at)), ..record.site(sites.len() < MOST_SITES) };
        if sites.len() < MOST_SITES {
            sites.push(site);
        } else {
            let key = (site.device, site.what, site.call.clone(), site.library.clone(), site.package.clone());
            let sum = merged.entry(key).or_insert(Site { bytes: Bytes::ZERO, blocks: 0, ..site.clone() });
            (sum.bytes, sum.blocks) = (sum.bytes + site.bytes, sum.blocks + site.blocks);
        }
    }
    sites.extend(merged.into_values().take(MOST_SITES));
    sites
}

fn until_zero(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl Record<'_> {
    fn count(self, place: usize) -> u64 {
        self.bytes[place..].first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes)).min(IMPOSSIBLE)
    }

    /// A field of its origin.
    fn number(self, place: usize) -> u32 {
        self.bytes[offset_of!(layout::Site, origin) + place..]
            .first_chunk()
            .map_or(0, |&bytes| u32::from_le_bytes(bytes))
    }

    fn string(self, place: usize) -> Text {
        let rest = self.strings.get(self.number(place) as usize..).unwrap_or_default();
        Text::from_bytes(until_zero(&rest[..rest.len().min(2 * LONGEST_NAME)]))
    }

    fn site(self, with_place: bool) -> Site {
        let what = match self.number(offset_of!(Origin, what)) {
            what::CONTEXT => What::Context,
            what::STACKS => What::Stacks,
            what::CODE => What::Code,
            what::GRAPHS => What::Graphs,
            what::STREAMS => What::Streams,
            what::BUFFERS => What::Buffers,
            _ => What::Unknown,
        };
        Site {
            device: self.number(offset_of!(Origin, device)) as usize,
            what,
            call: self.string(offset_of!(Origin, call)),
            library: self.string(offset_of!(Origin, library)),
            package: self.string(offset_of!(Origin, package)),
            place: with_place.then(|| self.place()).flatten(),
            bytes: Bytes::ZERO,
            blocks: self.count(offset_of!(layout::Site, blocks)),
        }
    }

    fn place(self) -> Option<Location> {
        let filled = |place| Some(self.string(place)).filter(|text| !text.is_empty());
        let line = Some(self.number(offset_of!(Origin, line))).filter(|&line| line > 0);
        let function = filled(offset_of!(Origin, function))?;
        Some(Location {
            file: filled(offset_of!(Origin, file))?,
            line,
            function: if line.is_some() { function } else { demangled(function) },
            caller: filled(offset_of!(Origin, caller)).map(demangled),
            source: filled(offset_of!(Origin, source)),
        })
    }
}

/// A short symbol can stand for an endless name, so this fails once it is full.
struct Name(String);

impl fmt::Write for Name {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        if self.0.len() > LONGEST_NAME { Err(fmt::Error) } else { Ok(()) }
    }
}

/// A C++ or Rust function's name, without its parameters.
fn demangled(symbol: Text) -> Text {
    // The compiler marks its copies and parts of a function, as in `grow.isra.0`.
    let (mut name, plain) = (Name(String::new()), symbol.split('.').next().unwrap_or_default());
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let _ = match rustc_demangle::try_demangle(&symbol) {
        Ok(rust) => fmt::write(&mut name, format_args!("{rust:#}")).ok(),
        Err(_) => (cpp_demangle::Symbol::new(plain).ok().filter(|_| plain.starts_with("_Z")))
            .and_then(|cpp| cpp.structured_demangle(&mut name, &options).ok()),
    };
    if name.0.is_empty() { plain.into() } else { name.0.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_become_the_names_in_the_source() {
        for (symbol, name) in [
            ("_ZN7Decoder4keepEmRKSt6vectorIiSaIiEE", "Decoder::keep"),
            ("_ZL4growm.isra.0", "grow"),
            ("_ZN3job4main17h0123456789abcdefE", "job::main"),
            ("main.cold", "main"),
            ("f", "f"),
        ] {
            assert_eq!(&*demangled(symbol.into()), name);
        }
    }
}
