//! The settings that every transport has.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use verbstream_cq::{Options, Wait};
use verbstream_proto::{
    Hello, MAX_DEPTH, MAX_MESSAGE_SIZE, MAX_POOL_LEN, PACKET_LEN, SLOT_PAYLOAD,
};

use super::auto::Transport;
use super::check::check;
use super::lag::Lag;
use super::network::{ACK_TIMEOUTS_PER_LINK_TIMEOUT, NetworkSettings, WIDE_QUEUE_DEPTH};
use super::plain::PlainSettings;
use super::port::PortSettings;
use super::udp::UdpSettings;
use crate::error::{Error, ErrorKind, Result};

const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
const LOAN_POOL: usize = 64 << 20;
const MAX_PEERS: usize = 1 << 16;
const MAX_SPILL_LIMIT: usize = isize::MAX as usize / 2;

/// The settings of one end. The two ends need not agree.
///
/// A value out of range makes the call that uses it fail with [`ErrorKind::InvalidInput`].
///
/// ```
/// use verbstream::{Config, Wait};
///
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// let listener = Config::new().wait(Wait::Sleep).queue_depth(256).listen("shm://quotes").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) wait: Wait,
    pub(crate) queue_depth: usize,
    /// `queue_depth` if it was set, since some transports have defaults of their own.
    pub(crate) chosen_depth: Option<usize>,
    pub(crate) prefetch: usize,
    pub(crate) max_message_size: usize,
    pub(super) max_receive_size: Option<usize>,
    pub(crate) spill_limit: usize,
    pub(crate) loan_pool: usize,
    pub(crate) tag: u16,
    pub(crate) on_lag: Lag,
    /// This end is a feed, as its hello says.
    pub(crate) publishes: bool,
    pub(crate) max_peers: Option<usize>,
    /// `None` leaves it to the transport, which knows the peer.
    pub(crate) copy_payloads: Option<bool>,
    pub(crate) abort_on_drop: bool,
    pub(crate) allowed_uids: Vec<u32>,
    transports: Option<Vec<Transport>>,

    pub(crate) local_addr: Option<IpAddr>,
    pub(crate) handshake_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) link_timeout: Duration,
    pub(crate) network: NetworkSettings,
    pub(crate) plain: PlainSettings,
    pub(crate) port: PortSettings,
    pub(crate) udp: UdpSettings,
    pub(crate) port_filter: Option<Vec<u16>>,
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            wait: Wait::default(),
            queue_depth: 64,
            chosen_depth: None,
            prefetch: Options::DEFAULT_PREFETCH,
            max_message_size: 16 << 20,
            max_receive_size: None,
            spill_limit: 64 << 20,
            loan_pool: LOAN_POOL,
            tag: 0,
            on_lag: Lag::Wait,
            publishes: false,
            max_peers: None,
            copy_payloads: None,
            abort_on_drop: true,
            allowed_uids: Vec::new(),
            transports: None,

            local_addr: None,
            handshake_timeout: Duration::from_secs(10),
            close_timeout: Duration::from_secs(10),
            link_timeout: Duration::from_secs(10),
            network: NetworkSettings::default(),
            plain: PlainSettings::default(),
            port: PortSettings::default(),
            udp: UdpSettings::new(),
            port_filter: None,
        }
    }

    /// How long to poll before sleeping. The default is [`Wait::Adaptive`].
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// The receive window, in slots of 16 KiB: 64 by default, from 1 to 4,096. Many small messages
    /// share a slot. Over verbs each slot is locked memory; over shared memory the window is
    /// rounded up to a power of two. Over `rdma://` the default is 128 where locked memory can
    /// be spared, and over `tcp://` it grows to 512 on a long path. Over `rdma-ud://` a slot is one datagram, and the default 512.
    /// In [plain](Self::plain) mode it is one message. `udp://` has [`slots`](Self::slots) in its place.
    pub fn queue_depth(mut self, slots: usize) -> Self {
        self.queue_depth = slots;
        self.chosen_depth = Some(slots);
        self
    }

    /// What a [publisher](crate::Listener::into_send_queue) does about a subscriber that is a window behind. The
    /// default is [`Lag::Wait`].
    pub fn on_lag(mut self, lag: Lag) -> Self {
        self.on_lag = lag;
        self
    }

    /// Further users that shared memory admits, as clients or as the listener. Each end must admit
    /// the other. Their messages are [copied](Self::copy_payloads) on arrival.
    /// A later call replaces the list.
    pub fn allow_uids(mut self, uids: impl IntoIterator<Item = u32>) -> Self {
        self.allowed_uids = uids.into_iter().collect();
        self
    }

    /// How many messages a receive call drains beyond those asked for: 1,048,576 by default, at
    /// most 4,194,304. With 0 every call goes to the device. Messages packed together are drained
    /// together.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.prefetch = messages;
        self
    }

    /// The largest message that this end sends or takes: 16 MiB by default, at most 1 GiB. A sender
    /// keeps to the smaller of its own limit and its peer's.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = bytes;
        self.plain.message_size = Some(bytes);
        self
    }

    /// The largest message that this end takes: [`max_message_size`](Self::max_message_size) by default, at most
    /// 1 GiB. The peer's larger send fails with [`MessageTooLarge`](ErrorKind::MessageTooLarge), so a server can take
    /// short requests and give long answers. A longer datagram is dropped, and plain mode has only the other limit.
    pub fn max_receive_size(mut self, bytes: usize) -> Self {
        self.max_receive_size = Some(bytes);
        self
    }

    /// How much heap waiting messages may fill while a call waits for more than the window holds:
    /// 64 MiB by default, at most a quarter of the address space. In a
    /// [queue of many peers](crate::Listener::into_recv_queue) it is the budget of them all, and bounds
    /// their large messages, their pools and the replies that wait for them.
    pub fn spill_limit(mut self, bytes: usize) -> Self {
        self.spill_limit = bytes;
        self
    }

    /// The bound on the pool that a connection's [loans](crate::SendQueue::loan) and other large
    /// messages pass through: 64 MiB by default, at most 64 GiB, and 0 for none. Each direction has
    /// one, of the smaller of the two ends' sizes. It takes memory only as it is used.
    ///
    /// Over `rdma://` a pool is locked whole, at both ends, at its first use. So the default
    /// shrinks to leave half of `ulimit -l` free. Large messages are copied where that leaves none, as
    /// on any transport where address space is limited. In a queue of many peers, all pools together
    /// stay within this or [`spill_limit`](Self::spill_limit), whichever is larger.
    pub fn loan_pool(mut self, bytes: usize) -> Self {
        self.loan_pool = bytes;
        self
    }

    /// How many peers a [queue of many](crate::Listener::into_recv_queue) takes at once: by default 4,096
    /// over `shm://` and `tcp://`, and over `rdma://` 256 or what the device has room for; from 1 to 65,536.
    /// Over verbs each has a reserve of locked memory, and fewer peers get larger packets.
    pub fn max_peers(mut self, peers: usize) -> Self {
        self.max_peers = Some(peers);
        self
    }

    /// Whether to copy each message to the heap on arrival, so that a `shm://` peer cannot change it
    /// while it is read. That costs a copy and an allocation for each record, and large messages come
    /// in pieces. By default only the messages of another user's process are copied.
    pub fn copy_payloads(mut self, copy: bool) -> Self {
        self.copy_payloads = Some(copy);
        self
    }

    /// What the peer gets after the last message, if the last `SendQueue` is dropped with no
    /// [`shutdown`](crate::SendQueue::shutdown) or [`finish`](crate::SendQueue::finish). With `true`, the
    /// default, it is [`PeerLost`](ErrorKind::PeerLost), so a task that is cancelled or returns early
    /// cannot look finished. With `false` it is `None`, except in a panic. Either way only that
    /// direction ends.
    ///
    /// A [`ByteStream`](crate::ByteStream) closes on drop as a socket does, and a fan-in queue finishes
    /// towards a client that has finished and been answered.
    pub fn abort_on_drop(mut self, abort: bool) -> Self {
        self.abort_on_drop = abort;
        self
    }

    /// For the command, whose two ends know each other by it; see `Connection::peer_tag`.
    #[doc(hidden)]
    pub fn tag(mut self, tag: u16) -> Self {
        self.tag = tag;
        self
    }

    /// The address, and so the device, that `rdma://` and `tcp://` connect from, and that
    /// `rdma-ud://` and `udp://` send from or join a group on. By default the route decides.
    pub fn local_addr(mut self, ip: IpAddr) -> Self {
        self.local_addr = Some(ip);
        self
    }

    /// The transports that `auto://` may choose from: at least one, and by default all, or with TLS
    /// all but RDMA, which is not encrypted. Their order does not matter.
    ///
    /// Without [`Tcp`](Transport::Tcp), connecting fails with
    /// [`Unsupported`](ErrorKind::Unsupported) if no other works, and a listener refuses `tcp://`.
    pub fn transports(mut self, transports: impl IntoIterator<Item = Transport>) -> Self {
        self.transports = Some(transports.into_iter().collect());
        self
    }

    /// The destination ports whose packets `pcap://` gives: at least one, and by default all.
    /// Packets to other ports do not count as drops.
    pub fn port_filter(mut self, ports: impl IntoIterator<Item = u16>) -> Self {
        self.port_filter = Some(ports.into_iter().collect());
        self
    }

    /// How long connecting, or accepting one peer, may take: 10 s by default, from 1 ms to a day.
    pub fn handshake_timeout(mut self, limit: Duration) -> Self {
        self.handshake_timeout = limit;
        self
    }

    /// How long a shutdown, or a disconnect, waits while nothing moves: 10 s by default, from 1 ms to
    /// a day.
    pub fn close_timeout(mut self, limit: Duration) -> Self {
        self.close_timeout = limit;
        self
    }

    /// How long an RDMA or TCP link may be dead before it fails: 10 s by default, from 1 ms to a day.
    /// An idle link is probed up to five times in that period. Over TCP, less than 2 s counts as 2 s.
    pub fn link_timeout(mut self, limit: Duration) -> Self {
        self.link_timeout = limit;
        self
    }

    pub(crate) fn check_ranges(&self) -> Result<()> {
        check("queue_depth", self.queue_depth, 1..=MAX_DEPTH)?;
        check("prefetch", self.prefetch, 0..=Options::MAX_PREFETCH)?;
        check("max_message_size", self.max_message_size, 0..=MAX_MESSAGE_SIZE)?;
        check("max_receive_size", self.receive_limit(), 0..=MAX_MESSAGE_SIZE)?;
        check("spill_limit", self.spill_limit, 0..=MAX_SPILL_LIMIT)?;
        check("loan_pool", self.loan_pool, 0..=MAX_POOL_LEN)?;
        check("max_peers", self.max_peers.unwrap_or(1), 1..=MAX_PEERS)?;
        check("handshake_timeout", self.handshake_timeout, TIMEOUTS)?;
        check("close_timeout", self.close_timeout, TIMEOUTS)?;
        check("link_timeout", self.link_timeout, TIMEOUTS)?;
        self.port.peer_timeout.map_or(Ok(()), |limit| check("peer_timeout", limit, TIMEOUTS))?;
        self.network.check()?;
        self.plain.check()?;
        self.udp.check()?;
        if self.transports.as_ref().is_some_and(Vec::is_empty) {
            let text = "`transports` is empty; give it a transport, or leave it unset for all";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if self.port_filter.as_ref().is_some_and(Vec::is_empty) {
            let text = "`port_filter` is empty; give it a port, or leave it unset for all ports";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(())
    }

    /// The settings, for a call that needs a runtime.
    pub(crate) fn checked(self) -> Result<Self> {
        self.check_ranges()?;
        if tokio::runtime::Handle::try_current().is_err() {
            let text = "no Tokio runtime is running here; make this call inside one";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // A receiver could not map a pool that it has offered.
        let is_limited = getrlimit(Resource::As).current.is_some();
        Ok(if is_limited && self.has_default_pool() { self.loan_pool(0) } else { self })
    }

    pub(crate) fn hello(&self) -> Hello {
        Hello {
            depth: self.queue_depth,
            max_message_size: self.receive_limit(),
            packet_len: PACKET_LEN,
            pool_len: if self.copy_payloads == Some(true) { 0 } else { self.loan_pool },
            close_timeout: self.close_timeout.min(self.port.peer_timeout.unwrap_or(Duration::MAX)),
            moves: false,

            tag: self.tag,
            publishes: self.publishes,
        }
    }

    /// The largest message that this end takes.
    pub(crate) fn receive_limit(&self) -> usize {
        self.max_receive_size.unwrap_or(self.max_message_size)
    }

    /// Why `auto://` may not choose `transport`, if that is so.
    pub(crate) fn rules_out(&self, transport: Transport) -> Option<&'static str> {
        match &self.transports {
            Some(named) => {
                (!named.contains(&transport)).then_some("`Config::transports` leaves it out")
            }
            None => (transport == Transport::Rdma && self.port.requires_tls())
                .then_some("it is not encrypted, and TLS is required"),
        }
    }

    pub(crate) fn allows(&self, transport: Transport) -> bool {
        self.rules_out(transport).is_none()
    }

    /// An error if TLS is required of `what`, which cannot carry it.
    pub(crate) fn refuse_tls(&self, what: impl std::fmt::Display) -> Result<()> {
        let text = format!("{what} cannot carry TLS; use tcp:// or auto://, or leave TLS out");
        if self.port.requires_tls() {
            Err(Error::new(ErrorKind::Unsupported, text))
        } else {
            Ok(())
        }
    }

    /// Whether the pool's size is ours to lower where memory is scarce.
    pub(crate) fn has_default_pool(&self) -> bool {
        self.loan_pool == LOAN_POOL
    }

    /// The bound on the pools of all a listener's peers together.
    pub(crate) fn pools_limit(&self) -> usize {
        self.spill_limit.max(self.loan_pool)
    }

    /// The bytes of a pool that is shared with the end that sent `hello`, or 0.
    pub(crate) fn pool_shared_with(&self, hello: &Hello) -> usize {
        self.hello().pool_shared_with(hello)
    }

    pub(crate) fn queue_options(&self) -> Options {
        Options::new().wait(self.wait).prefetch(self.prefetch)
    }

    pub(crate) fn device_ack_timeout(&self) -> Duration {
        self.network.ack_timeout.unwrap_or(self.link_timeout / ACK_TIMEOUTS_PER_LINK_TIMEOUT)
    }

    /// These settings with the defaults for a fast card, unless the user has chosen the depth.
    pub(crate) fn widened(mut self) -> Self {
        if self.chosen_depth.is_none() {
            (self.queue_depth, self.network.is_wide) = (WIDE_QUEUE_DEPTH, true);
        }
        self
    }

    pub(crate) fn window_bytes(&self) -> usize {
        self.queue_depth * SLOT_PAYLOAD
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
