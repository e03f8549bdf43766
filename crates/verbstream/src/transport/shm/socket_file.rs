//! The socket file of a `shm+unix://` listener: making it, replacing a dead one, and removing it.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, Mode, OFlags};
use tokio::net::UnixListener;

use crate::error::{Error, ErrorKind, Result};

/// Removes the file when it is dropped, unless another has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    /// Keeps its inode's number from being used again.
    file: File,
}

impl SocketFile {
    /// With `for_anyone`, the file's mode lets every user reach the handshake, which checks who it is.
    pub(super) async fn bind(
        path: &str,
        for_anyone: bool,
        limit: Duration,
    ) -> Result<(Self, UnixListener)> {
        let doing = format!("cannot listen at shm+unix://{path}");
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => {
                let text = format!("{doing}: its folder does not exist; make that first");
                Error::new(ErrorKind::InvalidAddress, text).caused_by(error)
            }
            _ => Error::io(&doing, error),
        };
        let absolute = std::path::absolute(path).map_err(failed)?;
        let listener = match UnixListener::bind(path) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                if !fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
                    let text = format!(
                        "{doing}: what is there is not a socket; move it, or choose another path"
                    );
                    return Err(Error::new(ErrorKind::AddrInUse, text));
                }
                replace(path, absolute.parent().unwrap_or(&absolute), error, limit).await
            }
            bound => bound,
        };
        let listener = listener.map_err(failed)?;
        let this = Self::open(absolute).map_err(failed)?;
        if for_anyone {
            // Through the descriptor, since the path may have become a link by now.
            let own = format!("/proc/self/fd/{}", this.file.as_raw_fd());
            fs::set_permissions(own, Permissions::from_mode(0o666))
                .map_err(|error| Error::io(&doing, error))?;
        }
        Ok((this, listener))
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        match file.metadata()?.file_type().is_socket() {
            true => Ok(Self { path, file }),
            false => Err(rustix::io::Errno::ADDRINUSE.into()),
        }
    }
}

/// Binds in place of a socket that no process has. Otherwise gives `in_use`.
async fn replace(
    path: &str,
    folder: &Path,
    in_use: io::Error,
    limit: Duration,
) -> io::Result<UnixListener> {
    // A live listener refuses a datagram socket for its type, and so never hears of this.
    let probe = || {
        UnixDatagram::unbound()?
            .connect(path)
            .map_or_else(|error| io::Result::Ok(error.kind()), |()| Ok(io::ErrorKind::Other))
    };
    // Of two that find it dead at once, the second would remove the first one's socket.
    let (folder, start) = (File::open(folder)?, Instant::now());
    while rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive).is_err() {
        if start.elapsed() >= limit || probe()? != io::ErrorKind::ConnectionRefused {
            return Err(in_use);
        }
        // Nothing tells of a lock's release.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    match probe()? {
        io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
        io::ErrorKind::NotFound => {}
        _ => return Err(in_use),
    }
    UnixListener::bind(path)
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let identity = |found: Metadata| (found.dev(), found.ino());
        if let (Ok(ours), Ok(there)) = (self.file.metadata(), fs::symlink_metadata(&self.path))
            && identity(ours) == identity(there)
        {
            // If this fails, the next listener replaces it.
            let _ = fs::remove_file(&self.path);
        }
    }
}
