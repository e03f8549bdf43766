//! An open device, and what it can do.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use crate::cm::OwnedId;
use crate::device_events::{DeviceEvents, Dispatcher, Interest};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Locality;
use crate::sys::{self, Handle, Verbs};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// An open RDMA device. Clones share one context.
///
/// Objects for an rdma_cm connection must be made on [`CmId::device`](crate::CmId::device), not on
/// a device opened by name. Two handles are equal if objects made on them can be used together.
#[derive(Clone, Debug)]
pub struct Device {
    context: Arc<Context>,
    /// librdmacm may close its context once no id uses it. Declared last, to outlive `context`.
    _lender: Option<Arc<OwnedId>>,
}

#[derive(Debug)]
struct Context {
    verbs: &'static Verbs,
    handle: Handle<sys::ibv_context>,
    opened_by_us: bool,
    name: String,
    transport: Transport,
    locality: Locality,
    dispatcher: Arc<Dispatcher>,
    /// Whether a memory window could be made, once that was tried.
    makes_windows: OnceLock<bool>,
}

/// The family of wire protocols that a device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand, or RoCE, which carries it over Ethernet.
    InfiniBand,
    /// iWARP. A send that finds no receive is fatal, and the side that connects sends first.
    Iwarp,
    /// A vendor's own protocol.
    Other,
}

/// The largest queues that a device can make, and the optional features that it has.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceLimits {
    /// Whether it claims type-2 [memory windows](crate::MemoryWindow). Some that do cannot make one,
    /// which [`ProtectionDomain::has_windows`](crate::ProtectionDomain::has_windows) finds out.
    pub has_windows: bool,
    /// Whether it runs a window's bind again when it resends the requests before it, which fails the
    /// connection. Soft-RoCE does, and nothing but its vendor number tells.
    pub repeats_binds: bool,
    /// Whether a read of several packets can fail the connection and yet complete as a success, with
    /// bytes missing. Soft-RoCE in Linux 6.12 does that when a late acknowledgement interrupts the
    /// answer. The success of a later request shows that the read was whole.
    pub cuts_reads_short: bool,
    /// Whether it has compare-and-swap and fetch-add.
    pub has_atomics: bool,
    /// Whether it takes [flow rules](crate::FlowRule).
    pub has_flow_steering: bool,
    /// How many ports it has.
    pub ports: u8,
    /// Requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// Entries in one completion queue.
    pub max_completion_queue_depth: u32,
    /// Shared receive queues: 0 if the device has none.
    pub max_shared_queues: u32,
    /// Receives in one shared receive queue.
    pub max_shared_queue_depth: u32,
    /// Reads and atomics that one queue pair may have under way.
    pub max_initiator_depth: u8,
    /// Those of its peer that one queue pair may serve at once.
    pub max_responder_resources: u8,
}

/// The state of one port of a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number on the device, from 1.
    pub number: u8,
    /// Its local identifier on InfiniBand; otherwise 0.
    pub lid: u16,
    /// Whether the link is up and can carry traffic.
    pub is_active: bool,
    /// The most payload in one packet, in bytes: a power of two from 256 to 4096.
    pub mtu: u32,
    /// The most bytes in one work request: 2 GiB, if the device does not say.
    pub max_message_size: u32,
    /// Whether its packets need a global route header, even within one InfiniBand subnet.
    pub needs_global_header: bool,
}

impl Device {
    /// The names of this machine's devices, such as `mlx5_0`.
    pub fn names() -> Result<Vec<String>> {
        let list = DeviceList::get()?;
        // SAFETY: the list keeps its devices alive.
        let name = |&device| unsafe { name_of(device) };
        Ok(list.devices().iter().map(name).collect())
    }

    /// Opens the device of that name, in a context of its own.
    pub fn open(name: &str) -> Result<Self> {
        let list = DeviceList::get()?;
        // SAFETY: the list keeps its devices alive.
        let is_wanted = |&&device: &&_| unsafe { name_of(device) } == name;
        let Some(&device) = list.devices().iter().find(is_wanted) else {
            return Err(Error::new(
                ErrorKind::NoDevice,
                format!("there is no RDMA device named {name:?}; use one that `rdma link` lists"),
            ));
        };
        // SAFETY: the device is alive, and the context takes a reference of its own to it.
        let handle = Handle::created(unsafe { (list.verbs.ibv_open_device)(device) })
            .map_err(|errno| Error::os(format_args!("open {name}"), errno))?;
        Ok(Self {
            // SAFETY: the context is open, and nobody else closes it.
            context: Arc::new(unsafe { Context::new(list.verbs, handle, true) }),
            _lender: None,
        })
    }

    /// # Safety
    ///
    /// `handle` is the context that librdmacm has bound `lender` to.
    pub(crate) unsafe fn lent(
        handle: Handle<sys::ibv_context>,
        lender: Arc<OwnedId>,
    ) -> Result<Self> {
        // All ids on a device share a context, and so must share the reader of its events.
        static LENT: Mutex<Vec<(usize, Weak<Context>)>> = Mutex::new(Vec::new());

        let verbs = Verbs::get()?;
        let address = handle.as_ptr().addr();
        let mut lent = LENT.lock().unwrap_or_else(PoisonError::into_inner);
        lent.retain(|(_, context)| context.strong_count() > 0);
        let known = lent.iter().find(|(known, _)| *known == address);
        let context = known.and_then(|(_, context)| context.upgrade()).unwrap_or_else(|| {
            // SAFETY: every `Device` that shares the context holds an id that keeps it open.
            let context = Arc::new(unsafe { Context::new(verbs, handle, false) });
            lent.push((address, Arc::downgrade(&context)));
            context
        });
        Ok(Self { context, _lender: Some(lender) })
    }

    /// The kernel's name for the device.
    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// The wire protocol.
    pub fn transport(&self) -> Transport {
        self.context.transport
    }

    /// Asks the device for its limits.
    pub fn limits(&self) -> Result<DeviceLimits> {
        let mut attr = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `attr` is valid for writes.
        match unsafe { (self.verbs().ibv_query_device)(self.as_ptr(), &mut attr) } {
            0 => Ok(DeviceLimits {
                repeats_binds: attr.vendor_id == SOFT_ROCE_VENDOR,
                cuts_reads_short: attr.vendor_id == SOFT_ROCE_VENDOR,
                has_windows: attr.device_cap_flags
                    & (sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B)
                    != 0,
                has_atomics: attr.atomic_cap != sys::IBV_ATOMIC_NONE,
                has_flow_steering: attr.device_cap_flags & sys::IBV_DEVICE_MANAGED_FLOW_STEERING
                    != 0,
                ports: attr.phys_port_cnt,
                max_queue_depth: attr.max_qp_wr.try_into().unwrap_or(0),
                max_completion_queue_depth: attr.max_cqe.try_into().unwrap_or(0),
                max_shared_queues: attr.max_srq.try_into().unwrap_or(0),
                max_shared_queue_depth: attr.max_srq_wr.try_into().unwrap_or(0),
                max_initiator_depth: attr.max_qp_init_rd_atom.clamp(0, 255) as u8,
                max_responder_resources: attr.max_qp_rd_atom.clamp(0, 255) as u8,
            }),
            errno => Err(Error::os(format_args!("query {}", self.name()), errno)),
        }
    }

    /// Asks the device about a port. Ports are numbered from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and `attr` is valid for writes.
        match unsafe { (self.verbs().ibv_query_port)(self.as_ptr(), number, &mut attr) } {
            0 => Ok(Port {
                number,
                lid: attr.lid,
                is_active: attr.state == sys::IBV_PORT_ACTIVE,
                mtu: 128 << attr.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
                max_message_size: if attr.max_msg_sz > 0 { attr.max_msg_sz } else { 1 << 31 },
                needs_global_header: attr.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            }),
            errno => Err(Error::os(format_args!("query port {number} of {}", self.name()), errno)),
        }
    }

    /// Subscribes to the events about the device and its ports.
    pub fn events(&self) -> Result<DeviceEvents> {
        DeviceEvents::subscribe(self, Interest::default())
    }

    /// The first 256 entries of a port's GID table, which are all that a path can name. Before
    /// rdma-core 32 there are none.
    pub(crate) fn gids(&self, port: u8) -> impl Iterator<Item = sys::ibv_gid_entry> {
        let query = self.verbs().query_gid();
        // The table has holes, which fail like the end does.
        (0..=u8::MAX).filter_map(move |index| {
            let mut entry = sys::ibv_gid_entry::default();
            let size = size_of_val(&entry);
            // SAFETY: the context is open, and `entry` is valid for writes of that size.
            let result =
                unsafe { query?(self.as_ptr(), port.into(), index.into(), &mut entry, 0, size) };
            (result == 0).then_some(entry)
        })
    }

    pub(crate) fn locality(&self) -> Locality {
        self.context.locality
    }

    pub(crate) fn makes_windows(&self) -> &OnceLock<bool> {
        &self.context.makes_windows
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.context.verbs
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_context {
        self.context.handle.as_ptr()
    }

    pub(crate) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.context.dispatcher
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.as_ptr() == other.as_ptr()
    }
}

impl Eq for Device {}

impl Context {
    /// # Safety
    ///
    /// The context stays open until the result is dropped.
    unsafe fn new(
        verbs: &'static Verbs,
        handle: Handle<sys::ibv_context>,
        opened_by_us: bool,
    ) -> Self {
        // SAFETY: an open context keeps its device alive, and the library ends its path with a NUL.
        let (name, transport, folder) = unsafe {
            let device = (*handle.as_ptr()).device;
            let folder = CStr::from_ptr((&raw const (*device).ibdev_path).cast());
            (name_of(device), (*device).transport_type, folder.to_string_lossy())
        };
        Self {
            verbs,
            handle,
            opened_by_us,
            name,
            transport: match transport {
                sys::IBV_TRANSPORT_IB => Transport::InfiniBand,
                sys::IBV_TRANSPORT_IWARP => Transport::Iwarp,
                _ => Transport::Other,
            },
            locality: Locality::of(&folder),
            dispatcher: Arc::default(),
            makes_windows: OnceLock::new(),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.opened_by_us {
            // SAFETY: every object made on the context held a `Device`, so none is in use.
            unsafe { (self.verbs.ibv_close_device)(self.handle.as_ptr()) };
        }
    }
}

/// # Safety
///
/// `device` is alive.
unsafe fn name_of(device: *mut sys::ibv_device) -> String {
    // SAFETY: the library ends the name with a NUL.
    let name = unsafe { CStr::from_ptr((&raw const (*device).name).cast()) };
    name.to_string_lossy().into_owned()
}

/// The devices that exist now.
pub(crate) struct DeviceList {
    verbs: &'static Verbs,
    list: Handle<*mut sys::ibv_device>,
    len: usize,
}

impl DeviceList {
    pub(crate) fn get() -> Result<Self> {
        let verbs = Verbs::get()?;
        let mut len = 0;
        // SAFETY: `len` is valid for writes.
        let list = Handle::created(unsafe { (verbs.ibv_get_device_list)(&mut len) })
            .map_err(|errno| Error::discovery("list RDMA devices", errno))?;
        let len = len.try_into().unwrap_or(0);
        Ok(Self { verbs, list, len })
    }

    pub(crate) fn devices(&self) -> &[*mut sys::ibv_device] {
        // SAFETY: the library returned this many entries.
        unsafe { std::slice::from_raw_parts(self.list.as_ptr(), self.len) }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and is freed once.
        unsafe { (self.verbs.ibv_free_device_list)(self.list.as_ptr()) };
    }
}
