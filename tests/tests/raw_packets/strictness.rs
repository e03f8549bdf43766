//! The test device catches what it is there to catch.

mod on_test_device {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use crate::rig::{built, compiler, sources, succeed};

    const BREACHES: &[(&str, &str)] = &[
        ("skip-init", "cannot go from state 0 to 2"),
        ("port-in-rtr", "does not take the attributes"),
        ("post-in-reset", "posted in the reset state"),
        ("deep-queue", "capacity is out of range"),
        ("post-before-poll", "more receives were posted than the queue holds"),
        ("shallow-cq", "a completion queue overran"),
        ("outside-region", "outside its region"),
        ("write-posted", "the bytes of a posted receive were written"),
        ("no-mac", "needs the destination's MAC address"),
        ("partial-mask", "covers part of a field"),
        ("blocking-read", "would block"),
        ("no-ack", "with an event unacknowledged"),
        ("double-ack", "acknowledged twice"),
        ("region-first", "deregistered with receives posted"),
        ("flow-last", "a queue_pair was destroyed while it was in use"),
        ("queue-pair-last", "a completion_queue was destroyed while it was in use"),
        ("use-after-destroy", "used after it was destroyed"),
        ("leak", "a context was leaked"),
    ];

    #[test]
    #[ignore = "needs a C compiler and the rdma-core headers"]
    fn each_misuse_aborts_the_process() {
        let program = built().join("misuse");
        let inputs = [sources().join("check/misuse.c"), built().join("libibverbs.so.1")];
        succeed(compiler().args(inputs).arg("-o").arg(&program));
        let misuse = |name| {
            let mut command = Command::new(&program);
            // Any core file lands in the build folder.
            command.arg(name).env("LD_LIBRARY_PATH", built()).current_dir(built());
            command
        };
        succeed(&mut misuse("none"));
        for &(name, breach) in BREACHES {
            let output = misuse(name).output().unwrap();
            let printed = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{name}: {printed}");
            assert!(printed.contains(breach), "{name}: {printed}");
        }
    }
}
