//! What the kernel says about a network interface in this thread's namespace.

#![allow(unsafe_code)]

use std::array;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::error::{Error, ErrorKind, Result, errno};

#[derive(Clone, Debug)]
pub(super) struct Interface {
    pub(super) name: String,
    /// `None` unless it is Ethernet.
    pub(super) mac: Option<[u8; 6]>,
    pub(super) mtu: u32,
}

impl Interface {
    pub(super) fn by_index(index: u32) -> Result<Self> {
        Self::ask(index).map_err(|errno| {
            let action = format!("look up network interface {index}");
            match errno {
                libc::ENODEV => {
                    let remedy = "use one that `ip link` lists";
                    Error::explained(ErrorKind::NoDevice, action, errno, remedy)
                }
                _ => Error::os(action, errno),
            }
        })
    }

    fn ask(index: u32) -> Result<Self, i32> {
        // A socket of any family answers these requests.
        let socket = UnixDatagram::unbound().map_err(|error| error.raw_os_error().unwrap_or(0))?;
        // SAFETY: zeroes are a valid request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_ifindex = index.cast_signed();
        // Each answer keeps the name, which the first fills in.
        let mut ask = |code| {
            // SAFETY: the three codes below read and write one `ifreq`.
            match unsafe { libc::ioctl(socket.as_raw_fd(), code as _, &raw mut request) } {
                0 => Ok(request),
                _ => Err(errno()),
            }
        };
        let name = ask(libc::SIOCGIFNAME)?.ifr_name.map(|byte| byte.to_ne_bytes()[0]);
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        // SAFETY: each member is the one that its code has just set.
        let (address, mtu) = unsafe {
            (
                ask(libc::SIOCGIFHWADDR)?.ifr_ifru.ifru_hwaddr,
                ask(libc::SIOCGIFMTU)?.ifr_ifru.ifru_mtu,
            )
        };
        Ok(Self {
            name: String::from_utf8_lossy(name).into_owned(),
            mac: (address.sa_family == libc::ARPHRD_ETHER)
                .then(|| array::from_fn(|at| address.sa_data[at].to_ne_bytes()[0])),
            mtu: mtu.cast_unsigned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_not_ethernet() {
        let loopback = Interface::by_index(1).unwrap();
        assert_eq!((loopback.name.as_str(), loopback.mac), ("lo", None));
        assert!(loopback.mtu >= 1280, "{loopback:?}");
    }

    #[test]
    fn an_unknown_index_is_named() {
        let error = Interface::by_index(2_000_000_000).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoDevice);
        assert!(error.to_string().contains("interface 2000000000"), "{error}");
    }
}
