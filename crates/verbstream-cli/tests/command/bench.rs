//! `bench`. These check its reports, and never its speed.

use crate::run::{run, shm, start};

fn both_ends_report_the_rate(addr: &str) {
    let report =
        run(&format!("bench rate {addr} --size 128 --count 5000 --json")).assert(0, "").json();
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!((figure("messages_per_second") * figure("seconds") - 5000.0).abs() < 1.0);
    assert!((figure("bytes_per_second") / figure("messages_per_second") - 128.0).abs() < 0.01);
}

#[test]
fn the_rate_over_shared_memory_is_reported() {
    both_ends_report_the_rate(&shm());
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_rate_over_rdma_is_reported() {
    both_ends_report_the_rate("rdma://192.0.2.2:0");
}

#[test]
fn two_processes_report_the_same_percentiles() {
    let mut server = start(&format!("bench latency {} --listen --json", shm()));
    let client = run(&format!(
        "bench latency {} --connect --count 200 --wait sleep --json",
        server.address()
    ));
    let (report, theirs) = (client.assert(0, "").json(), server.finish().assert(0, "").json());
    assert_eq!((&report["count"], &theirs["count"]), (&200.into(), &200.into()));
    let times = ["median", "p90", "p99", "p999", "max"]
        .map(|name| report["latency_ns"][name].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    assert_eq!(theirs["latency_ns"]["max"], times[4]);
}

#[test]
fn work_that_cannot_be_done_is_refused() {
    run("bench rate shm://unused --size 100").assert(2, "multiple of 64");
    run("bench rate udp://127.0.0.1:1").assert(2, "shm://");
}
