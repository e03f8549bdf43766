//! What this process holds, in the kernel and in memory.
#![allow(unsafe_code)]

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use verbstream_tests::{KIB, MIB, bytes_in, lab, locked_bytes};

use crate::ends::SLACK;

/// Verbs objects go on another thread, after their handles, and nothing tells when.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// For Tokio's and the allocator's own caches.
const HEAP_NOISE: usize = 192 * KIB;
/// The same, with an arena for each thread. One send context is 256 KiB.
const RESIDENT_NOISE: usize = 4 * MIB;

/// Anonymous memory, but for thread stacks, which grow with whatever a thread happens to run.
fn resident_bytes() -> usize {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    // Each mapping ends with a line of flags.
    let (listed, _) = smaps.rsplit_once("VmFlags:").unwrap();
    let mappings = Vec::from_iter(listed.split("VmFlags:"));
    let is_guard_page = |it: &str| it.contains(" ---p ") && bytes_in(it, "Size:") == 4 * KIB;
    let others = mappings.windows(2).filter(|pair| !is_guard_page(pair[0]));
    others.map(|pair| bytes_in(pair[1], "Anonymous:")).sum()
}

#[derive(Debug)]
pub(crate) struct Census {
    exact: Exact,
    descriptors: usize,
    heap: usize,
    resident: usize,
}

#[derive(Debug, PartialEq)]
struct Exact {
    resources: String,
    /// Without Tokio's, whose pool keeps idle threads for a while.
    threads: usize,
    locked: usize,
}

impl Census {
    pub(crate) fn baseline() -> Self {
        // librdmacm opens each device once and keeps it, and this has it open them all.
        verbstream_verbs::release_removed_devices();
        Self::take()
    }

    fn take() -> Self {
        let resources = Command::new("rdma").arg("resource").output().unwrap().stdout;
        let resources = String::from_utf8(resources).unwrap();
        assert!(resources.contains(&format!("{}: pd", lab::server_device())), "{resources}");
        let names = fs::read_dir("/proc/self/task")
            .unwrap()
            .filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        let threads = names.filter(|name| !name.starts_with("tokio")).count();
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        // SAFETY: neither has a precondition.
        let heap = unsafe {
            libc::malloc_trim(0);
            libc::mallinfo2()
        };
        Self {
            exact: Exact { resources, threads, locked: locked_bytes() },
            descriptors,
            heap: heap.uordblks + heap.hblkhd,
            resident: resident_bytes(),
        }
    }

    /// Fails unless all is as it was within `limit`.
    pub(crate) async fn assert_restored(&self, limit: Duration) {
        self.settle(limit, |now| {
            (&now.exact, now.descriptors) == (&self.exact, self.descriptors)
                && now.heap < self.heap + HEAP_NOISE
                && now.resident < self.resident + RESIDENT_NOISE
        })
        .await;
    }

    /// The same, except for what handles keep: their memory, and their runtime's descriptors.
    pub(crate) async fn assert_devices_released(&self) {
        self.settle(Duration::ZERO, |now| now.exact == self.exact).await;
    }

    async fn settle(&self, limit: Duration, is_settled: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + limit + SLACK;
        loop {
            let now = Self::take();
            if is_settled(&now) {
                return;
            }
            assert!(Instant::now() < deadline, "it began as {self:?}\nand is now {now:?}");
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
