//! Reads the values of arguments. Each error says what to give instead.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU64;
use std::time::Duration;

use crate::monitor::output::selection::GpuId;
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9836);

fn seconds(text: &str, least: f64) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (least..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("give a number of seconds from {least} to 86400"))
}

pub fn positive<T: TryFrom<u64>>(text: &str) -> Result<T, &'static str> {
    let number = text.parse::<NonZeroU64>().map_err(|_| "give a whole number, 1 or more")?;
    number.get().try_into().map_err(|_| "give a smaller number")
}

/// Or a Slurm job's number.
pub fn pid(text: &str) -> Result<Pid, String> {
    text.parse().map_err(|_| match text.split_once('_') {
        Some((array, _)) if array.parse::<Pid>().is_ok() => {
            format!("for one task of a Slurm array, give the number that `squeue -j {array} -o '%i %A'` shows beside it")
        }
        _ => "give a whole number, as in the column PID".into(),
    })
}

pub fn interval(text: &str) -> Result<Duration, String> {
    seconds(text, 0.001)
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    seconds(text, 0.2)
}

/// Less would be too short to see a busy process use the CPU.
pub fn idle(text: &str) -> Result<Duration, String> {
    seconds(text, 0.4)
}

pub fn wait(text: &str) -> Result<Duration, String> {
    seconds(text, 0.0)
}

/// Units are binary however they are spelt, as an "80 GB" card's are. A bare number could mean any of them.
pub fn size(text: &str) -> Result<Bytes, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let is_named = |letter: &&str| {
        ["", "B", "iB"].iter().any(|end| unit.eq_ignore_ascii_case(&format!("{letter}{end}")))
    };
    let scale = ["K", "M", "G", "T"].iter().position(is_named).map(|place| (1024u64 << (10 * place)) as f64);
    let number = number.trim().parse::<f64>().ok().filter(|&number| number >= 0.0);
    let bytes = number.zip(scale).map(|(number, scale)| Bytes((number * scale) as u64));
    bytes.ok_or("give a size with its unit, as in 20G, 1.5GiB or 500M".into())
}

/// The items of one argument. The name keeps clap from taking each item for an argument.
pub type List<T> = Vec<T>;

/// Blanks around an item and empty items are dropped. An empty list would select everything, so it is refused.
fn list<T>(text: &str, separators: &[char], item: impl Fn(&str) -> Option<T>) -> Option<List<T>> {
    let items = text.split(separators).map(str::trim).filter(|item| !item.is_empty());
    items.map(item).collect::<Option<List<T>>>().filter(|items| !items.is_empty())
}

pub fn gpus(text: &str) -> Result<List<GpuId>, &'static str> {
    let gpu = |item: &str| match item.split_once('-').unwrap_or((item, item)) {
        (kind, rest)
            if ["GPU", "MIG"].contains(&&*kind.to_uppercase()) && !rest.is_empty() && kind != item =>
        {
            Some(GpuId::Uuid(item.into()))
        }
        (first, last) => Some(first.parse().ok()?..=last.parse().ok()?)
            .filter(|range| !range.is_empty())
            .map(GpuId::Indices),
    };
    list(text, &[',', ' ', '\n'], gpu).ok_or("give indices, ranges or UUIDs, as in 0,3 or 0-3 or GPU-8f6c")
}

/// A name from a directory service may hold a space.
pub fn users(text: &str) -> Result<List<Text>, &'static str> {
    list(text, &[',', '\n'], |name| Some(name.into())).ok_or("give names or numbers, as in ada,1001")
}

pub fn pids(text: &str) -> Result<List<Pid>, &'static str> {
    list(text, &[',', ' ', '\n'], |pid| pid.parse().ok()).ok_or("give process numbers, as in 4127,4128")
}

/// Besides `HOST:PORT`: a port alone is on loopback, and `:PORT` is on every interface, as with other exporters.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = if let Ok(port) = text.parse() {
        Some(SocketAddr::new(DEFAULT_ADDRESS.ip(), port))
    } else if let Ok(host) = text.trim_matches(['[', ']']).parse() {
        Some(SocketAddr::new(host, DEFAULT_ADDRESS.port()))
    } else if text == "localhost" {
        Some(DEFAULT_ADDRESS)
    } else if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
        Some(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port))
    } else {
        // IPv4 first, where a name has both.
        text.to_socket_addrs().ok().and_then(Iterator::min)
    };
    found.ok_or(format!("give an address of this machine and a port up to 65535, as in {DEFAULT_ADDRESS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_explicit_address_leaves_loopback() {
        let read = |text| address(text).map(|address| address.to_string()).ok();
        for (text, expected) in [
            ("9000", "127.0.0.1:9000"),
            ("localhost:9000", "127.0.0.1:9000"),
            (":9000", "0.0.0.0:9000"),
            ("0.0.0.0", "0.0.0.0:9836"),
            ("localhost", "127.0.0.1:9836"),
            ("::1", "[::1]:9836"),
            ("[::1]", "[::1]:9836"),
            ("[::]:9000", "[::]:9000"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected));
        }
        assert_eq!(["", ":", "70000", "127.0.0.1:70000"].map(read), [None, None, None, None]);
    }
}
