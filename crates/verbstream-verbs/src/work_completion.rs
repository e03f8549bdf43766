//! What a device says about one finished request.

#![allow(unsafe_code)]

use std::fmt;

use crate::sys;

/// One entry of a completion queue. The default value is a blank, for filling arrays to
/// [poll](crate::CompletionQueue::poll) into.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct WorkCompletion(pub(crate) sys::ibv_wc);

/// The kind of request that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Opcode {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareAndSwap,
    /// A fetch-add.
    FetchAdd,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a memory window.
    Invalidate,
    /// A receive that a peer's send filled.
    Receive,
    /// A receive that a peer's write with immediate data used up, leaving its buffer untouched.
    ReceiveWriteImmediate,
    /// A request that this crate does not post.
    Other,
}

impl WorkCompletion {
    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// The number of the queue pair that the request was posted to.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.0.qp_num
    }

    /// The kind of request, or `None` if it failed: devices do not say then, so only the id can.
    #[inline]
    pub fn opcode(&self) -> Option<Opcode> {
        self.status().is_success().then_some(match self.0.opcode {
            sys::IBV_WC_SEND => Opcode::Send,
            sys::IBV_WC_RDMA_WRITE => Opcode::Write,
            sys::IBV_WC_RDMA_READ => Opcode::Read,
            sys::IBV_WC_COMP_SWAP => Opcode::CompareAndSwap,
            sys::IBV_WC_FETCH_ADD => Opcode::FetchAdd,
            sys::IBV_WC_BIND_MW => Opcode::Bind,
            sys::IBV_WC_LOCAL_INV => Opcode::Invalidate,
            sys::IBV_WC_RECV => Opcode::Receive,
            sys::IBV_WC_RECV_RDMA_WITH_IMM => Opcode::ReceiveWriteImmediate,
            _ => Opcode::Other,
        })
    }

    /// How many bytes were placed in the request's buffer: 0 for all but [`Opcode::Receive`].
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self.opcode() {
            Some(Opcode::Receive) => self.0.byte_len as usize,
            _ => 0,
        }
    }

    /// The immediate data that came with a receive, in host byte order.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        let present = self.status().is_success() && self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0;
        // SAFETY: both members of the union are a `u32`.
        present.then_some(u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data }))
    }

    /// Whether the device found a raw packet's IP and UDP checksums right. If not, it may not have
    /// looked: a ConnectX vouches only for IPv4.
    #[inline]
    pub fn has_good_checksums(&self) -> bool {
        self.status().is_success() && self.0.wc_flags & sys::IBV_WC_IP_CSUM_OK != 0
    }

    /// The device's own code for a failure.
    pub fn vendor_error(&self) -> u32 {
        self.0.vendor_err
    }
}

impl fmt::Debug for WorkCompletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkCompletion")
            .field("id", &self.id())
            .field("status", &self.status())
            .field("qp_num", &self.qp_num())
            .field("opcode", &self.opcode())
            .field("byte_len", &self.byte_len())
            .field("immediate", &self.immediate())
            .finish()
    }
}

/// How a request ended. Any failure also fails its queue pair.
///
/// Devices give different codes for the same fault. The text has the meaning and the C name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(sys::ibv_wc_status);

macro_rules! statuses {
    ($($constant:ident = $code:ident, $meaning:literal;)*) => {
        impl Status {
            $(
                #[doc = concat!("`", stringify!($code), "`: ", $meaning, ".")]
                pub const $constant: Self = Self(sys::$code);
            )*

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self.0 {
                    $(sys::$code => Some((stringify!($code), $meaning)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = IBV_WC_SUCCESS, "success";
    FLUSHED = IBV_WC_WR_FLUSH_ERR, "abandoned because the queue pair failed or disconnected";
    LOCAL_LENGTH = IBV_WC_LOC_LEN_ERR, "the message is too long for its buffer or the port";
    LOCAL_OPERATION = IBV_WC_LOC_QP_OP_ERR, "the queue pair could not carry out the request";
    LOCAL_PROTECTION = IBV_WC_LOC_PROT_ERR, "the buffer is not in a valid memory region";
    LOCAL_ACCESS = IBV_WC_LOC_ACCESS_ERR, "the peer wrote to memory not exposed to it";
    WINDOW_BIND = IBV_WC_MW_BIND_ERR, "a memory window could not be bound";
    BAD_RESPONSE = IBV_WC_BAD_RESP_ERR, "the peer's response made no sense";
    REMOTE_INVALID_REQUEST = IBV_WC_REM_INV_REQ_ERR, "the request is invalid or too long for its receive";
    REMOTE_ACCESS = IBV_WC_REM_ACCESS_ERR, "the peer has not exposed that memory";
    REMOTE_OPERATION = IBV_WC_REM_OP_ERR, "the peer could not carry out the request";
    REMOTE_ABORT = IBV_WC_REM_ABORT_ERR, "the peer aborted the request";
    RETRIES_EXCEEDED = IBV_WC_RETRY_EXC_ERR, "the peer did not answer, so it or the link is down";
    RECEIVER_NOT_READY = IBV_WC_RNR_RETRY_EXC_ERR, "the peer had no receive posted";
    RESPONSE_TIMEOUT = IBV_WC_RESP_TIMEOUT_ERR, "the peer's response did not come in time";
    FATAL = IBV_WC_FATAL_ERR, "the device failed";
    GENERAL = IBV_WC_GENERAL_ERR, "the device gave no reason";
}

impl Status {
    /// Whether the request was carried out.
    #[inline]
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// Whether the request was only abandoned, so that the cause is to be found elsewhere.
    #[inline]
    pub fn is_flushed(self) -> bool {
        self == Self::FLUSHED
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, meaning)) => write!(f, "{meaning} ({name})"),
            None => write!(f, "work completion status {}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "Status({})", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completion(status: Status, opcode: sys::ibv_wc_opcode) -> WorkCompletion {
        let mut raw = sys::ibv_wc {
            status: status.0,
            opcode,
            byte_len: 100,
            wc_flags: sys::IBV_WC_WITH_IMM,
            ..Default::default()
        };
        raw.__bindgen_anon_1.imm_data = 7_u32.to_be();
        WorkCompletion(raw)
    }

    #[test]
    fn a_failure_hides_the_fields_that_devices_leave_undefined() {
        let failed = completion(Status::FLUSHED, sys::IBV_WC_RECV);
        assert_eq!((failed.opcode(), failed.byte_len(), failed.immediate()), (None, 0, None));
    }

    #[test]
    fn a_write_with_immediate_data_puts_nothing_in_the_receive_buffer() {
        let write = completion(Status::SUCCESS, sys::IBV_WC_RECV_RDMA_WITH_IMM);
        assert_eq!((write.byte_len(), write.immediate()), (0, Some(7)));
        assert_eq!(completion(Status::SUCCESS, sys::IBV_WC_RECV).byte_len(), 100);
    }
}
