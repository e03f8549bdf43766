//! The exported functions of libibverbs and librdmacm, looked up at run time.

use std::error::Error as _;
use std::ffi::{c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use libc::sockaddr;
use libloading::Library;

use super::bindings::*;
use crate::error::{Error, ErrorKind, Result};

macro_rules! symbol_table {
    ($table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            #[allow(dead_code, reason = "keeps the functions above mapped")]
            library: Library,
        }

        impl $table {
            fn load(file: &str) -> Result<Self> {
                let missing = |error| library_missing(file, &error);
                // SAFETY: rdma-core's initialisers require nothing of the caller.
                let library = unsafe { Library::new(file) }.map_err(missing)?;
                Ok(Self {
                    // SAFETY: the signature is the header's, and the table keeps the library.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(missing)?,)*
                    library,
                })
            }
        }

        impl fmt::Debug for $table {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($table))
            }
        }
    };
}

symbol_table!(Verbs {
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    // The exported function, unlike the header's macro, leaves the fields after `flags` alone.
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint, *mut ibv_qp_init_attr) -> c_int;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
});

symbol_table!(RdmaCm {
    fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(*mut *mut ibv_context);
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_uint, c_uint, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_notify(*mut rdma_cm_id, ibv_event_type) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    fn rdma_join_multicast_ex(*mut rdma_cm_id, *mut rdma_cm_join_mc_attr_ex, *mut c_void) -> c_int;
    fn rdma_leave_multicast(*mut rdma_cm_id, *mut sockaddr) -> c_int;
});

/// The context, port, index, entry, flags and the entry's size.
type QueryGid =
    unsafe extern "C" fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;

/// Set while the library is loaded.
static HIDES_PAGES: OnceLock<bool> = OnceLock::new();

impl Verbs {
    pub(crate) fn get() -> Result<&'static Self> {
        static TABLE: OnceLock<Result<Verbs>> = OnceLock::new();
        let load = || Self::load("libibverbs.so.1").inspect(Self::protect_against_fork);
        TABLE.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Absent before rdma-core 32.
    pub(crate) fn query_gid(&'static self) -> Option<QueryGid> {
        // SAFETY: the signature is the header's, and the table keeps the library for ever.
        unsafe { self.library.get("_ibv_query_gid_ex") }.ok().map(|query| *query)
    }

    /// Whether registering memory hides each page that it touches from a child of `fork`.
    pub(crate) fn hides_pages(&self) -> bool {
        HIDES_PAGES.get() == Some(&true)
    }

    /// On older kernels a `fork` would move registered pages from under the device.
    fn protect_against_fork(&self) {
        type Query = unsafe extern "C" fn() -> ibv_fork_status;
        // SAFETY: the signature is the header's, and neither function takes an argument.
        unsafe {
            // Absent before rdma-core 35.
            let query = self.library.get::<Query>("ibv_is_fork_initialized");
            let is_needed = !query.is_ok_and(|query| query() == IBV_FORK_UNNEEDED);
            // This fails if other code has registered memory already; its choice then stands.
            HIDES_PAGES.get_or_init(|| is_needed && (self.ibv_fork_init)() == 0);
        }
    }
}

impl RdmaCm {
    pub(crate) fn get() -> Result<&'static Self> {
        static TABLE: OnceLock<Result<RdmaCm>> = OnceLock::new();
        let load = || Verbs::get().and_then(|_| Self::load("librdmacm.so.1"));
        TABLE.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

fn library_missing(file: &str, error: &libloading::Error) -> Error {
    let cause = error.source().unwrap_or(error);
    Error::new(
        ErrorKind::LibraryMissing,
        format!(
            "cannot load {file}: {cause}; install rdma-core (libibverbs1, librdmacm1 and \
             ibverbs-providers on Debian; libibverbs and librdmacm on Fedora)"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let error = Verbs::load("libverbstream-absent.so.1").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LibraryMissing);
        let text = error.to_string();
        assert!(text.contains("libverbstream-absent.so.1"), "{text}");
        assert!(text.contains("install rdma-core"), "{text}");
    }

    #[test]
    fn a_missing_symbol_is_named() {
        let error = RdmaCm::load("libc.so.6").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LibraryMissing);
        assert!(error.to_string().contains("rdma_get_devices"), "{error}");
    }
}
