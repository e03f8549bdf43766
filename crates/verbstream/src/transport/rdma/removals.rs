//! Letting go of a removed device on which this process has no id.
//!
//! librdmacm keeps open every device that it has used, and the removal of a software device waits
//! for that. With no id on it, only the kernel's hot-plug notices tell of the removal.

use std::io;
use std::task::{Context, Poll};

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use verbstream_cq::Notifier;

/// The kernel's own notices, and not udev's copies.
const KERNEL_GROUP: u32 = 1;
/// A notice starts with its action and the device's path, and the rest may be cut off.
const NOTICE_LEN: usize = 512;

pub(super) struct Removals(Notifier);

impl Removals {
    /// `None` if the process may not hear the notices, which only makes a removal wait.
    pub(super) fn open() -> Option<Self> {
        let open = || -> io::Result<_> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(
                AddressFamily::NETLINK,
                SocketType::DGRAM,
                flags,
                Some(KOBJECT_UEVENT),
            )?;
            bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
            Notifier::new(socket)
        };
        open().inspect_err(|error| tracing::debug!(%error, "no hot-plug notices")).ok().map(Self)
    }

    /// Acts on the notices that have come, and has `cx` woken by the next.
    pub(super) fn watch(&self, cx: &mut Context<'_>) {
        while let Poll::Ready(Ok(removed)) = self.0.poll_notified(cx, || Ok(self.take_notices())) {
            if removed {
                tokio::task::spawn_blocking(verbstream_verbs::release_removed_devices);
            }
        }
    }

    /// Returns whether an RDMA device may have been removed.
    fn take_notices(&self) -> bool {
        let (mut notice, mut removed) = ([0; NOTICE_LEN], false);
        loop {
            match rustix::io::read(&self.0, &mut notice) {
                Ok(len) => {
                    let text = String::from_utf8_lossy(&notice[..len]);
                    removed |= text.starts_with("remove@") && text.contains("/infiniband_verbs/");
                }
                // Some were lost.
                Err(Errno::NOBUFS) => removed = true,
                Err(_) => return removed,
            }
        }
    }
}
