//! Which users shared memory admits.

use std::path::Path;
use std::{fs, io};

use rustix::process::{geteuid, getuid};
use tokio::net::UnixStream;
use verbstream_proto::{HandshakeError, Refusal};

use crate::{Config, Error, ErrorKind, PeerCred, Result};

/// The kernel's default for `kernel.overflowuid`.
const OVERFLOW_UID: u32 = 65534;

/// The user at the other end of `socket`, if that is known to be ours or one of `allowed`.
pub(super) fn check_peer(socket: &UnixStream, allowed: &[u32]) -> Result<u32> {
    let uid = peer_of(socket)?.uid;
    check(uid, allowed).map(|()| uid)
}

/// `config` for a peer that runs as `uid`. Only our own user may write to what the program reads.
pub(super) fn trust(config: &Config, uid: u32) -> Config {
    let mut config = config.clone();
    if uid != geteuid().as_raw() {
        config.copy_payloads.get_or_insert(true);
    }
    config
}

/// Who is at the other end of `socket`, whose hello came from `sender`. Fails as [`check_peer`] does.
///
/// gVisor before November 2025 answers `SO_PEERCRED` with the caller's own credentials, so that
/// answer needs a second witness. No other does, and a listener may have changed its user since.
pub(super) fn identify(
    socket: &UnixStream,
    sender: Option<PeerCred>,
    allowed: &[u32],
) -> Result<PeerCred> {
    let peer = peer_of(socket)?;
    // Linux gives a sender's real user, which need not be the effective one.
    let is_us = |sender: &PeerCred| sender.pid == peer.pid && sender.uid == getuid().as_raw();
    match sender.filter(|sender| peer.pid() == Some(std::process::id()) && !is_us(sender)) {
        Some(sender) => check(sender.uid, allowed).map(|()| sender),
        None => Ok(peer),
    }
}

pub(super) fn peer_of(socket: &UnixStream) -> Result<PeerCred> {
    let peer = socket.peer_cred().map_err(|error| Error::io("cannot identify the peer", error))?;
    Ok(PeerCred { uid: peer.uid(), gid: peer.gid(), pid: peer.pid().unwrap_or(0) })
}

fn check(uid: u32, allowed: &[u32]) -> Result<()> {
    if uid == own_uid()? || (allowed.contains(&uid) && is_one_user(uid)?) {
        return Ok(());
    }
    Err(Error::handshake(HandshakeError::Refused(Refusal::OtherUser)))
}

/// All the users that a user namespace does not map read as the overflow uid.
fn is_one_user(uid: u32) -> Result<bool> {
    let overflow = read("/proc/sys/kernel/overflowuid")?.and_then(|text| text.trim().parse().ok());
    Ok(uid != overflow.unwrap_or(OVERFLOW_UID) || maps_every_user()?)
}

/// Our user, unless others can read as the same.
pub(super) fn own_uid() -> Result<u32> {
    let uid = geteuid().as_raw();
    if is_one_user(uid)? {
        return Ok(uid);
    }
    let text = format!(
        "shm:// cannot tell this user from others, since every user that its user namespace does \
         not map also reads as uid {uid}; run as another uid that is mapped, as with `unshare \
         --map-current-user`, and with /proc mounted"
    );
    Err(Error::new(ErrorKind::PermissionDenied, text))
}

fn maps_every_user() -> Result<bool> {
    // A kernel without user namespaces has no map.
    let Some(map) = read("/proc/self/uid_map")? else {
        return Ok(
            Path::new("/proc/self/stat").exists() && !Path::new("/proc/self/uid_map").exists()
        );
    };
    let counts = map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok());
    Ok(counts.sum::<u64>() >= u64::from(u32::MAX))
}

/// `None` if the system hides the file.
fn read(path: &str) -> Result<Option<String>> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(None),
        Err(error) => Err(Error::io(format_args!("cannot read {path}"), error)),
    }
}
