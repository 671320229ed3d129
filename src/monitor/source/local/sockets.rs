//! The sockets of one network namespace, and which is connected to which.
//!
//! The tables in `/proc/PID/net` have all but the peers of Unix sockets. Those come from the kernel's
//! `sock_diag` interface, which shows another namespace only to root.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::unix::{ShowFlags, StateFlags, UnixRequest};
use procfs_core::net::{TcpNetEntries, TcpState, UdpNetEntries, UnixNetEntries, UnixState};
use procfs_core::{ExplicitSystemInfo, FromBufRead, FromBufReadSI};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::monitor::proc::PROC;
use crate::monitor::sample::{Endpoint, FarEnd, Pid};
use crate::monitor::text::Text;

const TABLE_LIMIT: usize = 64 << 20;
/// Of this, the parser of the tables uses only the byte order.
const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 0,
    page_size: 0,
    is_little_endian: cfg!(target_endian = "little"),
};

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone, Debug)]
pub struct Socket {
    pub endpoint: Endpoint,
    /// `Held` says only that the far end is open here. Who holds it is for the caller to find.
    pub far_end: FarEnd,
    pub peer_inode: Option<u64>,
}

/// By inode. Sockets that nobody can reach a process through, such as netlink's, are left out.
pub type Sockets = HashMap<u64, Socket>;

/// The sockets in this process's network namespace.
pub fn read(pid: Pid) -> Fallible<Sockets> {
    // A table that changes while it is read can skip an entry, which would then look like a reset.
    let mut sockets = tcp(pid)?;
    sockets.extend(tcp(pid)?);
    sockets.extend(udp(pid)?);
    sockets.extend(unix(pid)?);
    Ok(sockets)
}

/// A kernel without IPv6 has no such tables.
fn both_families(pid: Pid, name: &str) -> Fallible<[Vec<u8>; 2]> {
    let table = |suffix: &str| PROC.read(pid, &format!("net/{name}{suffix}"), TABLE_LIMIT);
    Ok([table("")?, table("6").unwrap_or_default()])
}

fn tcp(pid: Pid) -> Fallible<Sockets> {
    let mut entries = Vec::new();
    for table in both_families(pid, "tcp")? {
        entries.extend(TcpNetEntries::from_buf_read(&*table, &SYSTEM)?.0);
    }
    // One end of a connection may have an IPv4 address in its IPv6 form.
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let inodes: HashMap<_, u64> = (entries.iter().filter(|entry| entry.inode != 0))
        .map(|entry| ((plain(entry.local_address), plain(entry.remote_address)), entry.inode))
        .collect();
    let listeners = entries.iter().filter(|entry| entry.state == TcpState::Listen);
    let served: HashSet<u16> = listeners.map(|entry| entry.local_address.port()).collect();
    let first_ephemeral = PROC.first_ephemeral_port();

    let sockets = entries.iter().map(|entry| {
        let (local, remote) = (plain(entry.local_address), plain(entry.remote_address));
        let peer_inode = inodes.get(&(remote, local)).copied();
        let far_end = match entry.state {
            TcpState::Listen => FarEnd::Listening,
            // A peer that has only finished sending still holds its end.
            _ if peer_inode.is_some() => FarEnd::Held,
            TcpState::CloseWait => FarEnd::Closed,
            _ => FarEnd::Unseen,
        };
        let endpoint = Endpoint::Tcp {
            port: local.1,
            peer_port: remote.1,
            is_ephemeral: first_ephemeral.is_some_and(|first| local.1 >= first),
            server_is_gone: (remote.0 == local.0 || remote.0.is_loopback()) && !served.contains(&remote.1),
        };
        (entry.inode, Socket { endpoint, far_end, peer_inode })
    });
    Ok(sockets.collect())
}

/// Those that take datagrams from anyone.
fn udp(pid: Pid) -> Fallible<Sockets> {
    let mut sockets = Sockets::new();
    for table in both_families(pid, "udp")? {
        let entries = UdpNetEntries::from_buf_read(&*table, &SYSTEM)?.0;
        sockets.extend(entries.iter().filter(|entry| entry.remote_address.port() == 0).map(|entry| {
            let endpoint = Endpoint::Udp { port: entry.local_address.port() };
            (entry.inode, Socket { endpoint, far_end: FarEnd::Listening, peer_inode: None })
        }));
    }
    Ok(sockets)
}

fn unix(pid: Pid) -> Fallible<Sockets> {
    let table = PROC.read(pid, "net/unix", TABLE_LIMIT)?;
    let entries = UnixNetEntries::from_buf_read(String::from_utf8_lossy(&table).as_bytes())?.0;
    let paths: HashMap<u64, Text> =
        entries.iter().filter_map(|entry| Some((entry.inode, Text::from_os(entry.path.as_ref()?)))).collect();
    let peers = unix_peers(pid)
        .inspect_err(|error| log::debug!("the peers of {pid}'s Unix sockets are unknown: {error}"))
        .unwrap_or_default();

    let sockets = entries.iter().filter_map(|entry| {
        let peer_inode = peers.get(&entry.inode).copied();
        let takes_datagrams = i32::from(entry.socket_type) == libc::SOCK_DGRAM;
        let far_end = match peer_inode {
            // A client that is still waiting to be accepted has no peer either, so 0 alone is not proof.
            Some(0) if entry.ref_count <= 2 => FarEnd::Closed,
            Some(0) => FarEnd::Unseen,
            // It only sends to a service, such as the system log.
            Some(peer) if takes_datagrams && peers.get(&peer) != Some(&entry.inode) => return None,
            Some(_) => FarEnd::Held,
            None if paths.contains_key(&entry.inode)
                && (takes_datagrams || entry.state != UnixState::CONNECTED) =>
            {
                FarEnd::Listening
            }
            None if entry.state == UnixState::CONNECTED => FarEnd::Unseen,
            None => return None,
        };
        let path = paths.get(&entry.inode).or_else(|| paths.get(&peer_inode?)).cloned();
        Some((entry.inode, Socket { endpoint: Endpoint::Unix { path }, far_end, peer_inode }))
    });
    Ok(sockets.collect())
}

/// The inode of each connected Unix socket's peer, which is 0 once nobody holds it.
fn unix_peers(pid: Pid) -> Fallible<HashMap<u64, u64>> {
    let namespace = PROC.other_network_namespace(pid)?;
    // A socket stays in the namespace where it was made, so only a short-lived thread has to go there.
    let open = move || {
        if let Some(namespace) = namespace {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        }
        rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )
    };
    let kernel = std::thread::Builder::new().spawn(open)?.join().map_err(|_| "a thread failed")??;

    let all = StateFlags::from_bits_retain(u32::MAX);
    let request = UnixRequest { state_flags: all, inode: 0, show_flags: ShowFlags::PEER, cookie: [0xff; 8] };
    let mut message =
        NetlinkMessage::new(NetlinkHeader::default(), SockDiagMessage::UnixRequest(request).into());
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut buffer = vec![0; 64 << 10];
    message.serialize(&mut buffer[..message.buffer_len()]);
    rustix::net::send(&kernel, &buffer[..message.buffer_len()], SendFlags::empty())?;

    let mut peers = HashMap::new();
    loop {
        let (length, _) = rustix::net::recv(&kernel, &mut buffer, RecvFlags::DONTWAIT)?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let reply = NetlinkMessage::<SockDiagMessage>::deserialize(rest)?;
            rest = rest.get(reply.header.length as usize..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::UnixResponse(socket)) => {
                    peers.extend(socket.peer().map(|peer| (u64::from(socket.header.inode), u64::from(peer))));
                }
                NetlinkPayload::Done(_) => return Ok(peers),
                other => return Err(format!("sock_diag answered {other:?}").into()),
            }
        }
    }
}
