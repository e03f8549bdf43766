//! What gVisor answers to `getsockopt`, where that is not what Linux does.

/// Replaces `getsockopt` in the test binary, and defines `IS_GVISOR`, a flag of each thread that turns
/// the imitation on.
#[macro_export]
macro_rules! imitate_gvisor {
    () => {
        thread_local!(static IS_GVISOR: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn getsockopt(fd: i32, level: i32, name: i32, out: *mut u8, len: *mut u32) -> i32 {
            // SAFETY: the kernel has just written `*len` bytes of the option's type to `out`.
            unsafe {
                let result = libc::syscall(libc::SYS_getsockopt, fd, level, name, out, len) as i32;
                match (level, name) {
                    _ if result != 0 || !IS_GVISOR.get() => {}
                    (libc::IPPROTO_TCP, libc::TCP_INFO) => out.write_bytes(0, *len as usize),
                    (libc::SOL_SOCKET, libc::SO_PEERCRED) => {
                        let (pid, uid, gid) = (libc::getpid(), libc::geteuid(), libc::getegid());
                        out.cast::<libc::ucred>().write(libc::ucred { pid, uid, gid });
                    }
                    _ => {}
                }
                result
            }
        }
    };
}
