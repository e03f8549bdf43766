//! The setters of `udp://`, of plain mode, of the network and of a port.

use std::sync::Arc;
use std::time::Duration;

use super::settings::Config;
use super::udp::UdpPath;
use crate::PeerInfo;

/// The settings of `udp://`.
impl Config {
    /// How many slots a `udp://` receiver has: from 1 to 1,048,576, and by default 8,192, or on the
    /// verbs path as many of those as locked memory allows. They are allocated once.
    pub fn slots(mut self, count: usize) -> Self {
        self.udp.slots = Some(count);
        self
    }

    /// The longest payload that a `udp://` slot holds: 9,000 bytes by default, from 1 to 65,535.
    /// A longer packet is dropped, and counted as [too long](crate::Drops::too_long).
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.udp.slot_size = bytes;
        self
    }

    /// Insists on one path for a `udp://` receiver, so that binding fails if it cannot be had. By
    /// default the verbs path is tried, and then the kernel's. A group takes the verbs path only if this
    /// says so, since **other programs on the host then no longer get its packets**.
    pub fn udp_path(mut self, path: UdpPath) -> Self {
        self.udp.path = Some(path);
        self
    }

    /// The network interface, such as `eth0`, that `udp://` receives on, joins groups on and sends
    /// through. By default [`local_addr`](Self::local_addr) decides for a group, and else the route.
    ///
    /// If it is down, a receiver logs a warning and waits, and a sender warns or fails. If it is
    /// removed, both fail.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.udp.interface = Some(name.into());
        self
    }

    /// The kernel's buffer for each `udp://` socket, which holds packets until they get a slot:
    /// 8 MiB by default, and under 1 GiB. Without `CAP_NET_ADMIN` the kernel cuts it to
    /// `net.core.rmem_max`, or for a sender to `net.core.wmem_max`.
    pub fn socket_buffer(mut self, bytes: usize) -> Self {
        self.udp.socket_buffer = Some(bytes);
        self
    }

    /// Whether `udp://` packets of one length may cross the kernel joined (GSO and GRO). On by
    /// default. Packets that were joined share an arrival time, and count as one if they find no
    /// room, which [`Drops::is_lower_bound`](crate::Drops::is_lower_bound) then says.
    pub fn udp_offload(mut self, offload: bool) -> Self {
        self.udp.offload = offload;
        self
    }

    /// The time to live of what `udp://` sends to a group: 1 by default, which no router passes on.
    pub fn multicast_hops(mut self, hops: u8) -> Self {
        self.udp.multicast_hops = hops;
        self
    }

    /// Paces a `udp://` sender to this many packets a second, at least 1. It sends what is due about
    /// once a millisecond, and after a pause at most 4 ms' worth at once.
    pub fn packets_per_second(mut self, rate: u64) -> Self {
        self.udp.packets_per_second = Some(rate);
        self
    }

    /// Like [`packets_per_second`](Self::packets_per_second), in bytes of payload. If both are set,
    /// both hold.
    pub fn bytes_per_second(mut self, rate: u64) -> Self {
        self.udp.bytes_per_second = Some(rate);
        self
    }
}

/// The settings of plain mode.
impl Config {
    /// Speaks [plain verbs](crate::plain) over `rdma://`: one message is one SEND, with no header,
    /// hello, credit or end mark.
    ///
    /// [`max_message_size`](Self::max_message_size) is then the size of each receive, 16 KiB by
    /// default, and [`queue_depth`](Self::queue_depth) their number: by default as many as fit in
    /// 2 MiB, from 2 to 512. A message of up to 1 MiB less 64 bytes can be sent.
    ///
    /// On iWARP a message that finds no receive ends the connection, so the depth must cover all
    /// that the peer sends ahead of the reader.
    pub fn plain(mut self) -> Self {
        self.plain.is_on = true;
        self
    }

    /// What a plain end tells its peer through rdma_cm: up to 56 bytes when connecting, and 196
    /// when accepting. The peer's is [`Connection::private_data`](crate::Connection::private_data).
    pub fn private_data(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.plain.private_data = bytes.into();
        self
    }

    /// The device of an [`endpoint`](Self::endpoint), such as `mlx5_0`. By default any will do.
    ///
    /// Everywhere else the address decides, and this is ignored with a warning; see
    /// [`local_addr`](Self::local_addr).
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.plain.device = Some(name.into());
        self
    }

    /// The index of an [`endpoint`](Self::endpoint)'s GID, for when the choice must be exact.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.plain.gid_index = Some(index);
        self
    }
}

/// The settings of the network and the card.
impl Config {
    /// The IP traffic class byte (DSCP times 4) of `rdma://`, `rdma-ud://`, `tcp://` and `udp://`, by
    /// which switches tell lossless traffic. By default it is the host's.
    ///
    /// On RoCE, the end that connects decides for both directions. On InfiniBand it is the QoS class,
    /// from which the subnet manager picks the service level.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.network.traffic_class = Some(class);
        self
    }

    /// The InfiniBand service level, from 0 to 15, in place of the subnet manager's choice. The end
    /// that connects decides for both directions. iWARP has none.
    pub fn service_level(mut self, level: u8) -> Self {
        self.network.service_level = Some(level);
        self
    }

    /// How long a RoCE or InfiniBand packet may go unacknowledged before it is sent again: from 8 µs
    /// to an hour, rounded up to 4.096 µs times a power of two. By default it is a 24th of
    /// [`link_timeout`](Self::link_timeout), which gives 537 ms.
    ///
    /// On a lossy network, a shorter one shortens the stall after a burst's last packet is lost. But
    /// seven timeouts in a row end the connection. Setting it needs Linux 5.1.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.network.ack_timeout = Some(timeout);
        self
    }

    /// The bytes that each send context of an `rdma://` or `tcp://` connection can have in flight:
    /// from 64 KiB to 64 MiB, rounded up to a power of two. Over verbs they are locked memory. The
    /// peer's [`queue_depth`](Self::queue_depth) must cover them too. Plain mode and the replies of a
    /// fan-in queue over verbs have sizes of their own.
    ///
    /// The default is 256 KiB. Where locked memory can be spared and `queue_depth` is not set, an
    /// `rdma://` connection takes 2 MiB for its first context, and 128 slots.
    pub fn send_window(mut self, bytes: usize) -> Self {
        self.network.send_window = Some(bytes);
        self
    }

    /// Lets a card write the bytes of a message in any order (PCIe relaxed ordering), which raises
    /// the bandwidth on some hosts. Messages stay whole and in order. It is off by default, since it
    /// needs rdma-core 28.
    pub fn relaxed_ordering(mut self, is_relaxed: bool) -> Self {
        self.network.placement.relaxed_ordering = is_relaxed;
        self
    }

    /// Asks for transparent huge pages for registered buffers of 2 MiB or more, which spares the card
    /// address translations. Off by default.
    pub fn huge_pages(mut self, is_huge: bool) -> Self {
        self.network.placement.huge_pages = is_huge;
        self
    }

    /// Whether `rdma://` uses memory windows on a device that offers them. On by default. Turn it off for
    /// a card whose windows fail. Large messages are then copied, and a fan-in queue's end cannot
    /// expose memory.
    pub fn memory_windows(mut self, uses_windows: bool) -> Self {
        self.network.placement.avoids_windows = !uses_windows;
        self
    }
}

/// The settings of a port.
impl Config {
    /// Has a listener ask `admit` about each client, on every transport, before that client's `connect` returns
    /// or a message of its is taken. One that is refused gets [`PermissionDenied`](crate::ErrorKind::PermissionDenied).
    /// It runs on the listener's runtime, so it must not block.
    ///
    /// ```
    /// // Only processes of this host, whichever address they have dialled.
    /// let config = verbstream::Config::new().admit(|peer| peer.cred().is_some());
    /// ```
    pub fn admit(mut self, admit: impl Fn(&PeerInfo) -> bool + Send + Sync + 'static) -> Self {
        self.port.admit = Some(Arc::new(admit));
        self
    }

    /// For so long, connecting tries again while nobody listens or the name does not resolve. The pauses grow
    /// from 10 ms to between 0.25 and 0.5 s. It never tries again after a refusal of rights or versions.
    pub fn retry_connect(mut self, limit: Duration) -> Self {
        self.port.retry_connect = limit;
        self
    }

    /// Fails a connection with [`TimedOut`](crate::ErrorKind::TimedOut) once the peer's runtime has not
    /// answered for so long: from 1 ms to a day, and off by default. Unlike [`link_timeout`](Self::link_timeout),
    /// it finds a peer that is stopped, or lost behind a proxy. It fires up to a quarter late.
    ///
    /// The peer needs no setting and no receive call. Plain mode has no way to ask.
    pub fn peer_timeout(mut self, limit: Duration) -> Self {
        self.port.peer_timeout = Some(limit);
        self
    }

    /// Has a `tcp://` or `auto://` listener require TLS. Any other network address is then an error.
    ///
    /// `auto://` may still move to shared memory, but to RDMA only if [`transports`](Self::transports) names it.
    #[cfg(feature = "tls")]
    pub fn tls_server(mut self, tls: Arc<rustls::ServerConfig>) -> Self {
        self.port.tls_server = Some(tls);
        self
    }

    /// [`tls_server`](Self::tls_server), for the end that connects.
    #[cfg(feature = "tls")]
    pub fn tls_client(mut self, tls: Arc<rustls::ClientConfig>) -> Self {
        self.port.tls_client = Some(tls);
        self
    }

    /// The DNS name or IP address that the listener's certificate must have. By default it is the host of the
    /// address.
    #[cfg(feature = "tls")]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.port.tls_server_name = Some(name.into());
        self
    }
}
