//! How the user's handles reach remote memory that the connection itself serves.

use std::future::ready;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::oneshot;
use verbstream_pages::Memory;
use verbstream_proto::RegionOffer;
use verbstream_verbs::RemoteAddress;

use super::serving::Opening;
use super::state::{Served, State};
use crate::remote::direct::{Gate, Mapping};
use crate::remote::{
    Exposed, Grant, Outcome, Registration, RemoteDevice, SlowCall, Terms, Work, unique_id,
};
use crate::{Error, ErrorKind, Result, blocking, lock};

/// The bit of a key which says that its region was offered for mapping.
const OFFERED: u32 = 1;
/// A write through a gate takes microseconds, and tells nobody of its end, so a revocation looks this often.
const WRITER_PERIOD: Duration = Duration::from_micros(200);
/// How long it waits for one, and how long if that peer has hung up and its process is not to be seen.
const WRITER_LIMIT: Duration = Duration::from_secs(10);
const LOST_WRITER_LIMIT: Duration = Duration::from_millis(250);

/// The connection beneath a [`Served`].
pub(crate) trait Channel: Send + Sync + 'static {
    /// Writes what is due, now or when there is room.
    fn flush(&self);

    /// Why the connection is over, if it is.
    fn fault(&self) -> Option<Error>;

    /// Reads what the peer has written so far, without waiting.
    fn catch_up(&self) {}

    /// Whether the peer's process is known to live.
    fn is_peer_running(&self) -> bool {
        false
    }
}

#[derive(Clone)]
struct ServedDevice {
    served: Arc<Served>,
    channel: Arc<dyn Channel>,
}

// No user code runs while its state is half changed.
impl UnwindSafe for ServedDevice {}
impl RefUnwindSafe for ServedDevice {}

impl Served {
    pub(crate) fn device(self: Arc<Self>, channel: Arc<dyn Channel>) -> Arc<dyn RemoteDevice> {
        Arc::new(ServedDevice { served: self, channel })
    }
}

impl ServedDevice {
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> Result<R> {
        let changed = Some(lock(&self.served.state))
            .filter(|state| !state.is_closed)
            .map(|mut state| change(&mut state));
        self.channel.flush();
        changed.ok_or_else(|| self.fault())
    }

    fn check_running(&self) -> Result<()> {
        self.channel.fault().map_or(Ok(()), Err)
    }

    fn grant(
        &self,
        Exposed { memory: region, range, access, file, .. }: Exposed,
    ) -> Result<Box<dyn Grant>> {
        self.check_running()?;
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())
            .map_err(|error| Error::io("cannot make a key", error))?;
        let (random, offset, memory) =
            (u128::from_ne_bytes(random), range.start as u64, region.slice(range));
        // It is aligned as the memory is, and leaves room for any length.
        let address = (random as u64 >> 4 << 3) | (memory.as_ptr().addr() as u64 % 8);
        let direct =
            file.filter(|_| self.served.shares_memory).and_then(|file| Some((file, Gate::new()?)));
        let (files, gate) =
            direct.map(|(region, (gate, file))| ((region, file), Arc::new(gate))).unzip();
        let key = self.change(|state| {
            let mut key = (random >> 64) as u32 & !OFFERED | u32::from(gate.is_some());
            while state.serving.openings.contains_key(&key) {
                key = key.wrapping_add(2);
            }
            if let Some((region, gate)) = files {
                state.offers.offer(
                    RegionOffer {
                        rights: access.0,
                        key,
                        address,
                        len: memory.len() as u64,
                        offset,
                    },
                    region,
                    gate,
                );
            }
            state
                .serving
                .openings
                .insert(key, Opening { region, memory, address, access, gate: gate.clone() });
            key
        })?;
        Ok(Box::new(ServedGrant {
            device: self.clone(),
            start: RemoteAddress { address, key },
            gate,
        }))
    }

    /// It blocks.
    fn await_writers(&self, gate: &Gate) -> Result<()> {
        let start = Instant::now();
        while gate.has_writers() {
            let is_lost =
                self.channel.fault().is_some_and(|fault| fault.kind() == ErrorKind::PeerLost);
            if is_lost && start.elapsed() > LOST_WRITER_LIMIT && !self.channel.is_peer_running() {
                break;
            } else if start.elapsed() > WRITER_LIMIT {
                let text = "the peer has stopped in the middle of a write to the region; end its process before the region is used again";
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            std::thread::sleep(WRITER_PERIOD);
        }
        Ok(())
    }
}

impl RemoteDevice for ServedDevice {
    fn terms(&self) -> Terms {
        Terms::default()
    }

    fn register(&self, memory: Arc<Memory>, _: bool) -> SlowCall<'_, Registration> {
        Box::pin(ready(self.check_running().map(|()| Registration {
            memory,
            id: self.served.id,
            _guard: Box::new(()),
        })))
    }

    fn expose(&self, exposed: Exposed) -> SlowCall<'_, Box<dyn Grant>> {
        Box::pin(ready(self.grant(exposed)))
    }

    fn check(&self, work: &Work) -> Result<()> {
        self.check_running()?;
        let is_ours =
            work.buffer.as_ref().is_none_or(|buffer| buffer.registration().id == self.served.id);
        if is_ours { Ok(()) } else { Err(Registration::foreign()) }
    }

    fn mapping(&self, RemoteAddress { key, .. }: RemoteAddress) -> Option<Arc<Mapping>> {
        let find = || lock(&self.served.state).offers.mapping(key);
        // An operation must not pass one that the owner has yet to serve, and may refuse.
        (key & OFFERED != 0 && !self.served.is_asking()).then(find)?.or_else(|| {
            // The descriptor, being a message, may have passed its offer.
            self.channel.catch_up();
            find()
        })
    }

    fn submit(&self, work: Work) -> Result<(u64, oneshot::Receiver<Outcome>)> {
        self.check(&work)?;
        self.change(|state| {
            // Under the lock, so that the queue is sorted by id.
            let id = unique_id();
            (id, state.asking.submit(id, work))
        })
    }

    fn withdraw(&self, id: u64) {
        lock(&self.served.state).asking.withdraw(id);
    }

    fn fault(&self) -> Error {
        self.channel.fault().unwrap_or_else(Error::closed)
    }
}

struct ServedGrant {
    device: ServedDevice,
    start: RemoteAddress,
    gate: Option<Arc<Gate>>,
}

impl UnwindSafe for ServedGrant {}
impl RefUnwindSafe for ServedGrant {}

impl Grant for ServedGrant {
    fn start(&self) -> RemoteAddress {
        self.start
    }

    fn revoke(self: Box<Self>) -> SlowCall<'static, ()> {
        let (device, gate) = (self.device.clone(), self.gate.clone());
        drop(self);

        match gate.filter(|gate| gate.has_writers()) {
            Some(gate) => Box::pin(blocking(move || device.await_writers(&gate))),
            None => Box::pin(ready(Ok(()))),
        }
    }
}

impl Drop for ServedGrant {
    fn drop(&mut self) {
        let _opening = lock(&self.device.served.state).revoke(self.start.key);
        self.gate.iter().for_each(|_| self.device.channel.flush());
    }
}
