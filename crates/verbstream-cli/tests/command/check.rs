//! `check`.

use std::process::Command;

use serde_json::Value;

use crate::run::{run, shm, start, under};

/// The names of the checks that had this `result`.
fn having<'a>(report: &'a Value, result: &str) -> Vec<&'a str> {
    let checks = report["checks"].as_array().unwrap().iter();
    checks
        .filter(|check| check["result"] == result)
        .map(|check| check["name"].as_str().unwrap())
        .collect()
}

#[test]
fn without_a_device_nothing_is_unsupported() {
    let report = run(&format!("check {} --json", shm())).assert(0, "").json();
    assert_eq!(having(&report, "unsupported"), [""; 0]);
    assert_eq!(having(&report, "pass").len(), 9);
}

#[test]
fn two_processes_print_the_same_report() {
    let mut server = start("check tcp://127.0.0.1:0 --listen --json --traffic-class 104");
    let client = run(&format!("check {} --connect --json --traffic-class 104", server.address()));
    let (ours, theirs) = (client.assert(0, "").json(), server.finish().assert(0, "").json());
    assert_eq!(
        (&ours["transport"], having(&ours, "pass")),
        (&"tcp".into(), having(&theirs, "pass"))
    );
    assert!(ours["listening"].is_object() && ours["listening"] == theirs["listening"]);
    assert!(ours["checks"][5]["figure"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_missing_peer_fails_the_first_check_and_no_other_is_tried() {
    let report = run(&format!("check {} --connect --json", shm())).assert(4, "error:").json();
    assert_eq!((having(&report, "fail"), having(&report, "pass").len()), (vec!["connect"], 0));
    run("check udp://127.0.0.1:1").assert(2, "rdma://");
    run("check shm://unused --service-level 16").assert(2, "service_level");
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_sound_device_passes_within_the_usual_locked_memory() {
    let limited = ["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"];
    let report = under(&limited, "check rdma://192.0.2.2:0 --from 192.0.2.1 --json")
        .finish()
        .assert(0, "")
        .json();
    assert_eq!(having(&report, "pass").len(), 9, "{report}");
    assert_eq!(report["listening"]["device"], "rxe1");
    assert_eq!(report["connecting"]["abilities"]["memory_windows"], true);
    assert_says(&report, &["64 slots", "in pieces", "packets of 2 KiB", "8192 KiB by `ulimit -l`"]);
}

#[test]
#[ignore = "needs a RoCE device"]
fn root_gets_the_fast_sizes_under_the_same_limit_and_is_told_why() {
    let report = under(
        &["prlimit", "--memlock=8388608"],
        "check rdma://192.0.2.2:0 --from 192.0.2.1 --json",
    )
    .finish()
    .assert(0, "")
    .json();
    assert_says(&report, &["128 slots", "packets of 16 KiB", "CAP_IPC_LOCK"]);
}

#[track_caller]
fn assert_says(report: &Value, parts: &[&str]) {
    assert!(parts.iter().all(|part| report.to_string().contains(part)), "{report}");
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_network_that_drops_long_packets_is_told_by_the_sizes_and_the_counters() {
    let ip = |arguments: &str| {
        assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success())
    };
    // The device goes by its interface's MTU, and never fragments.
    ip("route add 192.0.2.2/32 dev lab0 mtu lock 3000");
    let finished = run("check rdma://192.0.2.2:0 --from 192.0.2.1 --json");
    ip("route del 192.0.2.2/32 dev lab0");
    let report = finished.assert(4, "checks failed").json();
    assert!(
        having(&report, "pass").contains(&"latency") && having(&report, "fail").contains(&"sizes"),
        "{report}"
    );
    assert!(
        !report["connecting"]["counters_that_rose"].as_object().unwrap().is_empty(),
        "{report}"
    );
}
