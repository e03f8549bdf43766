//! Which users shared memory admits.

use std::path::Path;
use std::{fs, io};

use tokio::net::UnixStream;
use verbstream_proto::{HandshakeError, Refusal};

use crate::{Error, ErrorKind, Result};

/// The kernel's default for `kernel.overflowuid`.
const OVERFLOW_UID: u32 = 65534;

/// Fails unless the other end of `socket` is known to run as this user, or as one of `allowed`.
pub(super) fn check_peer(socket: &UnixStream, allowed: &[u32]) -> Result<()> {
    let peer = socket.peer_cred().map_err(|error| Error::io("cannot identify the peer", error))?;
    if peer.uid() == own_uid()? || (allowed.contains(&peer.uid()) && is_one_user(peer.uid())?) {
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
    let uid = rustix::process::geteuid().as_raw();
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
