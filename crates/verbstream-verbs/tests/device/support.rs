//! Blocking helpers, and a connection from the lab's second device to its first.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use verbstream_verbs::*;

/// Far longer than any step takes under emulation; reaching it fails the test.
pub(crate) const DEADLINE: Duration = Duration::from_secs(20);
/// Short, because resolving an address for the first time may take all of it.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const SERVER: &str = "192.0.2.1:0";
pub(crate) const CLIENT: &str = "192.0.2.2:0";
pub(crate) const DEPTH: u32 = 8;

pub(crate) fn is_iwarp() -> bool {
    std::path::Path::new("/sys/module/siw").exists()
}

/// The name of the server's device is that of 0, and the client's that of 1.
pub(crate) fn device_name(index: usize) -> String {
    format!("{}{index}", if is_iwarp() { "siw" } else { "rxe" })
}

pub(crate) fn capacity() -> Capacity {
    Capacity::new(DEPTH, DEPTH).inline_size(32)
}

pub(crate) fn wait_readable(fd: &impl AsRawFd) {
    let mut fd = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    let ready = unsafe { libc::poll(&mut fd, 1, DEADLINE.as_millis() as i32) };
    assert_eq!(ready, 1, "nothing came in time");
}

pub(crate) fn next_device_event(events: &mut DeviceEvents) -> DeviceEvent {
    struct Notify(mpsc::Sender<()>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (notify, notified) = mpsc::channel();
    let waker = Waker::from(Arc::new(Notify(notify)));
    loop {
        match events.poll_next(&mut Context::from_waker(&waker)) {
            Poll::Ready(event) => return event,
            Poll::Pending => notified.recv_timeout(DEADLINE).expect("no device event came in time"),
        }
    }
}

/// An id with a channel to itself.
pub(crate) struct Endpoint {
    pub(crate) id: CmId,
    pub(crate) channel: CmChannel,
}

impl Endpoint {
    pub(crate) fn new() -> Self {
        let channel = CmChannel::new().unwrap();
        Self { id: CmId::new(&channel).unwrap(), channel }
    }

    pub(crate) fn listening(address: &str) -> Self {
        let listener = Self::new();
        listener.id.bind(address.parse().unwrap()).unwrap();
        listener.id.listen(8).unwrap();
        listener
    }

    pub(crate) fn routed(from: &str, to: SocketAddr) -> Self {
        let client = Self::new();
        client.id.resolve_addr(Some(from.parse().unwrap()), to, RESOLVE_TIMEOUT).unwrap();
        assert!(matches!(client.next_event(), CmEvent::AddressResolved));
        client.id.resolve_route(RESOLVE_TIMEOUT).unwrap();
        assert!(matches!(client.next_event(), CmEvent::RouteResolved));
        client
    }

    /// An id that can have a queue pair, and no peer.
    pub(crate) fn unconnected() -> Self {
        Self::routed(CLIENT, "192.0.2.1:1".parse().unwrap())
    }

    pub(crate) fn next_event(&self) -> CmEvent {
        wait_readable(&self.channel);
        let (key, event) = self.channel.next_event().unwrap().unwrap();
        assert_eq!(key, self.id.key());
        event
    }

    pub(crate) fn next_request(&self) -> (Self, Vec<u8>) {
        let CmEvent::ConnectRequest { id, private_data } = self.next_event() else {
            panic!("expected a connection request");
        };
        let channel = CmChannel::new().unwrap();
        id.migrate(&channel).unwrap();
        (Self { id, channel }, private_data)
    }
}

pub(crate) type Constructor<Q> =
    fn(&CmId, &ProtectionDomain, &CompletionQueue, &CompletionQueue, Capacity) -> Result<Q>;

/// One end of a connection. Parents come first, so dropping it goes in the wrong order on purpose.
pub(crate) struct End<Q> {
    pub(crate) cm: Endpoint,
    pub(crate) domain: ProtectionDomain,
    pub(crate) channel: CompletionChannel,
    pub(crate) cq: CompletionQueue,
    pub(crate) qp: Q,
}

impl<Q> End<Q> {
    pub(crate) fn new(cm: Endpoint, create: Constructor<Q>) -> Self {
        let device = cm.id.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let channel = CompletionChannel::new(&device).unwrap();
        let cq = CompletionQueue::with_channel(&channel, 2 * DEPTH).unwrap();
        let qp = create(&cm.id, &domain, &cq, &cq, capacity()).unwrap();
        Self { cm, domain, channel, cq, qp }
    }

    pub(crate) fn region(&self, len: usize) -> MemoryRegion {
        self.domain.register(Arc::new(Memory::new(len).unwrap())).unwrap()
    }

    pub(crate) fn buffers(&self, count: usize, size: usize) -> VecDeque<Buffer> {
        self.region(count * size).into_buffers(count).unwrap()
    }

    pub(crate) fn next_completion(&self) -> WorkCompletion {
        next_completion(&self.cq, &self.channel)
    }
}

pub(crate) fn next_completion(cq: &CompletionQueue, channel: &CompletionChannel) -> WorkCompletion {
    let mut completion = [WorkCompletion::default()];
    loop {
        cq.arm().unwrap();
        if cq.poll(&mut completion).unwrap() == 1 {
            return completion[0];
        }
        wait_readable(channel);
        assert!(channel.take_events().unwrap() > 0);
    }
}

/// The client's end and the server's.
pub(crate) fn connect<Q>(create: Constructor<Q>) -> (End<Q>, End<Q>) {
    connect_between(CLIENT, SERVER, create)
}

pub(crate) fn connect_between<Q>(from: &str, to: &str, create: Constructor<Q>) -> (End<Q>, End<Q>) {
    let listener = Endpoint::listening(to);
    let client = End::new(Endpoint::routed(from, listener.id.local_addr().unwrap()), create);
    let params = ConnectParams::new().initiator_depth(u8::MAX).responder_resources(u8::MAX);
    client.cm.id.connect(&params).unwrap();
    let server = End::new(listener.next_request().0, create);
    server.cm.id.accept(&params).unwrap();
    for end in [&client, &server] {
        assert!(matches!(end.cm.next_event(), CmEvent::Established { .. }));
    }
    (client, server)
}

/// Runs `rdma` with those arguments, under the deadline, and returns what it printed.
pub(crate) fn rdma(arguments: &str) -> String {
    let output = std::process::Command::new("timeout")
        .args([&DEADLINE.as_secs().to_string(), "rdma"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "rdma {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
