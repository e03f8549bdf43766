//! Limits, and leaving nothing behind.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use verbstream_verbs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device"]
fn devices_are_found_by_name() {
    assert!(Device::names().unwrap().contains(&device_name(1)));
    assert_eq!(Device::open(&device_name(1)).unwrap().name(), device_name(1));
    assert_eq!(Device::open("absent0").unwrap_err().kind(), ErrorKind::NoDevice);
}

#[test]
#[ignore = "needs an RDMA device"]
fn sizes_beyond_the_device_name_its_limit() {
    let device = Device::open(&device_name(0)).unwrap();
    let limit = device.limits().unwrap().max_completion_queue_depth;
    for depth in [0, limit + 1] {
        let error = CompletionQueue::new(&device, depth).unwrap_err();
        assert!(error.to_string().contains(&format!("1 to {limit}")), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_queue_pair_needs_room_for_all_its_completions() {
    let [first, second] = [(); 2].map(|()| Endpoint::unconnected());
    let device = first.id.device().unwrap();
    let domain = ProtectionDomain::new(&device).unwrap();
    let cq = CompletionQueue::new(&device, 16).unwrap();
    let create =
        |on: &Endpoint, sends| QueuePair::new(&on.id, &domain, &cq, &cq, Capacity::new(sends, 8));

    assert_eq!(create(&first, 9).unwrap_err().kind(), ErrorKind::Exhausted);
    let qp = create(&first, 8).unwrap();
    assert_eq!(create(&second, 1).unwrap_err().kind(), ErrorKind::Exhausted);
    drop(qp);
    assert!(create(&second, 8).is_err(), "stale completions may still take up the room");
    assert_eq!(cq.poll(&mut [WorkCompletion::default()]).unwrap(), 0);
    create(&second, 8).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_domain_of_another_context_is_refused() {
    let listener = Endpoint::listening(SERVER);
    let cq = CompletionQueue::new(&listener.id.device().unwrap(), 16).unwrap();
    let domain = ProtectionDomain::new(&Device::open(&device_name(0)).unwrap()).unwrap();
    let error = QueuePair::new(&listener.id, &domain, &cq, &cq, capacity()).unwrap_err();
    assert!(error.to_string().contains("CmId::device"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn dropping_the_handles_frees_objects_descriptors_and_threads() {
    let count = |path| fs::read_dir(path).unwrap().count();
    let use_a_connection = || {
        let (mut client, server) = connect(QueuePair::new);
        client.qp.post_receives(&mut client.buffers(2, 64)).unwrap();
        let threads = count("/proc/self/task");
        let events = [&client, &client, &server].map(|end| end.qp.control().events().unwrap());
        assert_eq!(count("/proc/self/task"), threads + 2, "one reader for each device");
        drop((client, server, events));
    };
    // The `rdma` command comes first, as a joined thread may linger in /proc for an instant.
    let in_use = || (rdma("resource show"), count("/proc/self/fd"), count("/proc/self/task"));
    // librdmacm keeps a device open after its first use.
    drop(connect(QueuePair::new));
    let before = in_use();
    use_a_connection();
    assert_eq!(in_use(), before);
}

#[test]
#[ignore = "needs an RDMA device"]
fn too_little_locked_memory_names_the_limit_the_amount_and_the_remedy() {
    const LIMIT: &str = "VERBSTREAM_TEST_MEMLOCK";
    const CAP_IPC_LOCK: libc::c_ulong = 14;

    if let Ok(limit) = env::var(LIMIT) {
        let domain = ProtectionDomain::new(&Device::open(&device_name(0)).unwrap()).unwrap();
        let error = domain.register(Arc::new(Memory::new(1 << 20).unwrap())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockedMemory);
        for part in [&format!("lock {limit} bytes"), "1048576 bytes", "ulimit -l"] {
            assert!(error.to_string().contains(part), "{error}");
        }
    } else {
        // The limit is the process's, so this test runs itself again in one that is bound by it.
        for limit in [0, 65536] {
            let mut child = Command::new(env::current_exe().unwrap());
            child.args(["--ignored", "too_little_locked_memory"]).env(LIMIT, limit.to_string());
            // SAFETY: both calls are async-signal-safe.
            unsafe {
                child.pre_exec(move || {
                    libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
                    libc::setrlimit(
                        libc::RLIMIT_MEMLOCK,
                        &libc::rlimit { rlim_cur: limit, rlim_max: limit },
                    );
                    Ok(())
                });
            }
            let output = child.output().unwrap();
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(printed.contains("ok. 1 passed"), "{printed}");
        }
    }
}
