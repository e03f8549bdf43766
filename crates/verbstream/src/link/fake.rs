//! A fabric in memory, whose every step a test can delay or fail. It panics where a device would
//! end the connection: at a packet with no receive, or a request with no room.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use tokio::sync::Notify;
use verbstream_cq::Signal;
use verbstream_pages::Memory;
use verbstream_proto::{Link, MAX_CONTEXTS, PACKET_LEN, Role};

use super::*;
use crate::bulk::Account;
use crate::config::SEND_WINDOW;
use crate::connection::Watch;
use crate::driver::Lifecycle;
use crate::{Config, Connection, Error, PeerInfo, Result, Transport, lock};

const SEND_DEPTH: usize = 24;
pub(super) const CHAINS_IN_FLIGHT: usize = 2;

/// What can happen next to the oldest request of one end, at each stage of its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The device reads its bytes. On iWARP that completes all but a read.
    Transmit,
    Deliver,
    /// The peer's answer completes it.
    Acknowledge,
}

const STEPS: [Step; 3] = [Step::Transmit, Step::Deliver, Step::Acknowledge];

enum Event {
    Received { slot: usize, len: usize },
    Sent { id: u64, answered: bool },
    Failed(Error),
}

#[derive(Default)]
pub(super) struct Device {
    contexts: [Option<Arc<Memory>>; MAX_CONTEXTS],
    slots: Option<Arc<Memory>>,

    receives: VecDeque<usize>,
    /// The requests that wait for each [`Step`], with their bytes once those are read.
    stages: [VecDeque<(Request, Option<Vec<u8>>)>; 3],
    completed: u64,
    events: VecDeque<Event>,
    pub(super) is_armed: bool,
    signal: Signal,
    pub(super) held: Option<Step>,
    pub(super) arms: usize,
    pub(super) posts: usize,
    pub(super) lone_packets: usize,
    pub(super) driver_turns: usize,
}

impl Device {
    fn report(&mut self, event: Event) {
        self.events.push_back(event);
        if std::mem::take(&mut self.is_armed) {
            self.signal.notify();
        }
    }

    fn received(&self, slot: usize, len: usize) -> &[u8] {
        let start = self.slots.as_ref().unwrap().as_ptr().wrapping_add(slot * PACKET_LEN);
        // SAFETY: they are inside the slot, which is no longer posted.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.held = Some(Step::Transmit);
        self.report(Event::Failed(error));
    }
}

/// The devices of a client, which is end 0, and a server.
pub(super) struct Network {
    devices: Mutex<[Device; 2]>,
    proof: Proof,
    changed: Notify,
}

impl Network {
    pub(super) fn connect(proof: Proof, config: &Config) -> (Arc<Self>, [Connection; 2]) {
        let network = Arc::new(Self { devices: Mutex::default(), proof, changed: Notify::new() });
        let (depth, slots) = (config.queue_depth, Link::slots(config.queue_depth));
        let ends = [(0, Role::Active), (1, Role::Passive)].map(|(end, role)| {
            let memory = Arc::new(Memory::new(slots * PACKET_LEN).unwrap());
            let device =
                Device { slots: Some(memory), receives: (0..slots).collect(), ..Device::default() };
            network.devices()[end] = device;
            let fake = || Fake { network: network.clone(), end };
            let setup = Setup {
                fabric: fake(),
                link: Link::new(role, depth, depth),
                hello: config.hello(),
                peer: PeerInfo::new(Transport::Rdma, None),
                watch: Watch::Itself,
                place: Default::default(),
                account: Account::new(None, Lifecycle::new()),
                loans: None,
                open_remote: |_, _| unimplemented!("these tests have no remote memory"),
            };
            start(config, setup, fake()).unwrap()
        });
        (network, ends)
    }

    pub(super) fn devices(&self) -> MutexGuard<'_, [Device; 2]> {
        self.changed.notify_one();
        lock(&self.devices)
    }

    /// Takes every step that is not held, at once.
    pub(super) fn settle(&self) {
        while (0..6).any(|choice| self.step(choice)) {}
    }

    /// Takes steps from now on, in an order and at a pace that `seed` decides.
    pub(super) fn run(self: &Arc<Self>, mut seed: u64) {
        let network = self.clone();
        tokio::spawn(async move {
            loop {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let first = (seed >> 33) as usize;
                if !(first..first + 6).any(|choice| network.step(choice % 6)) {
                    network.changed.notified().await;
                } else if seed >> 61 == 0 {
                    tokio::task::yield_now().await;
                }
            }
        });
    }

    fn step(&self, choice: usize) -> bool {
        let [client, server] = &mut *lock(&self.devices);
        let (from, to) = if choice < 3 { (client, server) } else { (server, client) };
        let (stage, step) = (choice % 3, STEPS[choice % 3]);
        let next = (from.held != Some(step)).then(|| from.stages[stage].pop_front());
        let Some((request @ Request { id, body, signalled }, mut bytes)) = next.flatten() else {
            return false;
        };
        let is_read = matches!(body, Body::Read);
        let answered = is_read || self.proof == Proof::Completion;
        match (step, body, &bytes) {
            (Step::Transmit, Body::Packet(packet), _) => {
                let context = from.contexts[packet.context].as_ref().unwrap();
                // SAFETY: its request has not completed.
                bytes = Some(unsafe { packet.bytes(context) }.to_vec());
            }
            (Step::Transmit, Body::Control { bytes: control, .. }, _) => {
                bytes = Some(control.into())
            }
            (Step::Transmit, Body::LastWord { head, data }, _) => {
                // SAFETY: the link's session keeps the reason for as long as it lives.
                bytes = Some([&head[..], unsafe { data.0.as_ref() }].concat());
            }

            (Step::Deliver, _, Some(bytes)) => {
                let (slot, len) =
                    (to.receives.pop_front().expect("a receive is posted"), bytes.len());
                assert!(len <= PACKET_LEN);
                let start = to.slots.as_ref().unwrap().as_ptr().wrapping_add(slot * PACKET_LEN);
                // SAFETY: they fit the slot, which was posted.
                unsafe { start.copy_from(bytes.as_ptr(), len) };
                to.report(Event::Received { slot, len });
            }
            _ => {}
        }
        let completes_at = if answered { Step::Acknowledge } else { Step::Transmit };
        if step == completes_at && (signalled || is_read) {
            from.report(Event::Sent { id, answered });
        }
        from.stages
            .get_mut(stage + 1)
            .into_iter()
            .for_each(|next| next.push_back((request, bytes.take())));
        true
    }
}

struct Fake {
    network: Arc<Network>,
    end: usize,
}

impl Fake {
    fn with<R>(&self, work: impl FnOnce(&mut Device) -> R) -> R {
        work(&mut lock(&self.network.devices)[self.end])
    }
}

// SAFETY: a slot is written only after it is taken from `receives`, and the keeper holds its memory.
unsafe impl Fabric for Fake {
    const CAN_PEEK: bool = true;

    fn traits(&self) -> Traits {
        Traits {
            send_depth: SEND_DEPTH,
            send_window: SEND_WINDOW,
            slots: self.with(|device| device.slots.as_ref().unwrap().len() / PACKET_LEN),
            proof: self.network.proof,
            signals_every_chain: false,
            packets_per_post: 1,
            chains_in_flight: CHAINS_IN_FLIGHT,
            max_reply_len: Traits::SMALL_REPLY_LEN,
            has_locked_contexts: false,
        }
    }

    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        let memory = Arc::new(Memory::new(SEND_WINDOW).unwrap());
        Ok(self.with(|device| device.contexts[index].insert(memory).clone()))
    }

    unsafe fn post<'a>(&mut self, requests: impl Iterator<Item = &'a Request>) -> Result<()> {
        let device = &mut self.network.devices()[self.end];
        device.posts += 1;
        for request in requests {
            assert!(request.id < device.completed + SEND_DEPTH as u64, "the send queue is full");
            device.stages[0].push_back((*request, None));
        }
        Ok(())
    }

    unsafe fn post_receives(&mut self, slots: &[usize]) -> Result<()> {
        self.with(|device| {
            for &slot in slots {
                assert!(!device.receives.contains(&slot), "slot {slot} is posted twice");
                device.receives.push_back(slot);
            }
        });
        Ok(())
    }

    fn poll(&mut self, mut take: impl FnMut(Completion<'_>)) -> Result<()> {
        self.with(|device| {
            while let Some(event) = device.events.pop_front() {
                take(match event {
                    Event::Received { slot, len } => {
                        Completion::Packet { slot, bytes: device.received(slot, len) }
                    }
                    Event::Sent { id, answered } => {
                        device.completed = device.completed.max(id + 1);
                        Completion::Sent { id, answered }
                    }
                    Event::Failed(error) => Completion::Failed { slot: None, error },
                });
            }
        });
        Ok(())
    }

    fn poll_lone(&mut self, take: impl FnOnce(usize, &[u8]) -> bool) -> bool {
        self.with(|device| {
            let &mut [Event::Received { slot, len }] = device.events.make_contiguous() else {
                return false;
            };
            let is_taken = take(slot, device.received(slot, len));
            device.lone_packets += device.events.drain(..usize::from(is_taken)).len();
            is_taken
        })
    }

    fn arm(&mut self) -> Result<()> {
        self.with(|device| (device.is_armed, device.arms) = (true, device.arms + 1));
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.with(|device| device.signal.poll_notified(cx).map(Ok))
    }

    fn slot_keeper(&mut self) -> Box<dyn SlotKeeper> {
        Box::new(self.with(|device| device.slots.clone().unwrap()))
    }
}

impl Monitor<Self> for Fake {
    fn poll_fault(&mut self, _: &mut Context<'_>, _: &SharedEngine<Self>) -> Poll<Error> {
        self.with(|device| device.driver_turns += 1);
        Poll::Pending
    }
}
