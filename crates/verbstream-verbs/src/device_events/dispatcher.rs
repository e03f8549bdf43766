//! Routes one context's events to its subscribers.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use super::event::{self, Addressed, DeviceEvent};
use super::reader::Reader;
use crate::key::Key;
use crate::{Device, Result, sys};

/// The queues that a subscriber cares about: at most a queue pair and its two completion queues.
pub(crate) type Interest = [Option<Key>; 3];

#[derive(Debug, Default)]
pub(crate) struct Dispatcher(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Each with a handle that shows the context to be open.
    subscribers: Vec<(Arc<Mailbox>, Device)>,
    /// Present while there are subscribers.
    reader: Option<Reader>,
    /// Remembered for later subscribers, since a dead device says nothing more.
    device_failed: bool,
}

#[derive(Debug)]
pub(super) struct Mailbox {
    interest: Interest,
    contents: Mutex<(VecDeque<DeviceEvent>, Option<Waker>)>,
}

impl Dispatcher {
    pub(super) fn subscribe(device: &Device, interest: Interest) -> Result<Arc<Mailbox>> {
        let dispatcher = device.dispatcher();
        let mailbox = Arc::new(Mailbox { interest, contents: Mutex::default() });
        let mut state = lock(&dispatcher.0);
        if state.device_failed {
            mailbox.put(DeviceEvent::DeviceFatal);
        } else if state.reader.is_none() {
            sys::set_nonblocking(device.event_fd())?;
            let dispatcher = Arc::clone(dispatcher);
            let dispatch = move |closed| dispatcher.dispatch(closed);
            state.reader = Some(Reader::start(device.event_fd(), dispatch)?);
        }
        state.subscribers.push((Arc::clone(&mailbox), device.clone()));
        Ok(mailbox)
    }

    pub(super) fn unsubscribe(&self, mailbox: &Arc<Mailbox>) {
        let mut state = lock(&self.0);
        state.subscribers.retain(|(other, _)| !Arc::ptr_eq(other, mailbox));
        let idle_reader = state.subscribers.is_empty().then(|| state.reader.take());
        // The reader may need the lock in order to finish.
        drop(state);
        drop(idle_reader);
    }

    /// Delivers one event, so that the lock is never held for long.
    fn dispatch(&self, closed: bool) -> ControlFlow<()> {
        let mut state = lock(&self.0);
        let Some((_, device)) = state.subscribers.first() else {
            return ControlFlow::Break(());
        };
        // SAFETY: `device` keeps the context open.
        let event = match unsafe { event::next(device.verbs(), device.as_ptr()) } {
            Ok(Some(event)) => event,
            Ok(None) if !closed => return ControlFlow::Continue(()),
            Ok(None) | Err(_) => (DeviceEvent::DeviceFatal, None),
        };
        let device_failed = event.0 == DeviceEvent::DeviceFatal;
        state.device_failed |= device_failed;
        let mailboxes = state.subscribers.iter().map(|(mailbox, _)| mailbox);
        let wakers: Vec<_> = mailboxes.filter_map(|mailbox| mailbox.offer(event)).collect();
        // A waker may drop a task, and a subscription with it.
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        if device_failed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Mailbox {
    /// Keeps the event if it concerns this subscriber, and then returns the task to wake.
    fn offer(&self, (event, subject): Addressed) -> Option<Waker> {
        let concerned = subject.is_none() || self.interest.contains(&subject);
        concerned.then(|| self.put(event))?
    }

    fn put(&self, event: DeviceEvent) -> Option<Waker> {
        let (events, waker) = &mut *lock(&self.contents);
        // The newer copy is kept, so that a port that flaps ends in its true state.
        events.retain(|&waiting| waiting != event);
        events.push_back(event);
        waker.take()
    }

    pub(super) fn take(&self, waker: Option<&Waker>) -> Option<DeviceEvent> {
        let mut contents = lock(&self.contents);
        let event = contents.0.pop_front();
        if let (None, Some(waker)) = (event, waker) {
            let replaced = contents.1.replace(waker.clone());
            // Dropping a waker runs foreign code, which must not find the lock held.
            drop(contents);
            drop(replaced);
        }
        event
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mailbox(key: Key) -> Mailbox {
        Mailbox { interest: [Some(key), None, None], contents: Mutex::default() }
    }

    fn drain(mailbox: &Mailbox) -> Vec<DeviceEvent> {
        std::iter::from_fn(|| mailbox.take(None)).collect()
    }

    #[test]
    fn a_subscriber_gets_its_own_events_and_the_devices() {
        let ours = Key::unique();
        let mailbox = mailbox(ours);
        assert_eq!(mailbox.take(Some(Waker::noop())), None);
        let theirs = (DeviceEvent::QueuePairAccessError, Some(Key::unique()));
        assert!(mailbox.offer(theirs).is_none());
        assert!(mailbox.offer((DeviceEvent::QueuePairFatal, Some(ours))).is_some());
        mailbox.offer((DeviceEvent::DeviceFatal, None));
        assert_eq!(drain(&mailbox), [DeviceEvent::QueuePairFatal, DeviceEvent::DeviceFatal]);
    }

    #[test]
    fn a_flapping_port_leaves_a_bounded_backlog_that_ends_in_its_state() {
        let mailbox = mailbox(Key::unique());
        for _ in 0..100 {
            mailbox.put(DeviceEvent::PortDown(1));
            mailbox.put(DeviceEvent::PortActive(1));
        }
        mailbox.put(DeviceEvent::PortDown(1));
        assert_eq!(drain(&mailbox), [DeviceEvent::PortActive(1), DeviceEvent::PortDown(1)]);
    }
}
