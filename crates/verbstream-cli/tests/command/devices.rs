//! `devices`.

use serde_json::Value;

use crate::run::{run, under};

fn kinds(report: &Value) -> Vec<&str> {
    let problems = report["problems"].as_array().unwrap();
    assert!(
        problems.iter().all(|problem| problem["remedy"].as_str().unwrap().starts_with("sudo "))
    );
    // Other tests leave devices of their own in the lab, some with their links cut.
    let kinds = problems.iter().map(|problem| problem["kind"].as_str().unwrap());
    kinds.filter(|&kind| kind != "port_down").collect()
}

#[test]
fn a_machine_has_devices_or_is_told_why_not() {
    let report = run("devices --json").assert(0, "").json();
    let explained = kinds(&report)
        .iter()
        .any(|kind| ["library_missing", "no_device", "permissions"].contains(kind));
    assert!(explained || report["devices"][0].is_object(), "{report}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn ports_and_gids_are_listed_with_their_interfaces() {
    let report = run("devices --json").assert(0, "").json();
    assert_eq!(kinds(&report), [""; 0]);
    let devices = report["devices"].as_array().unwrap();
    let port = &devices.iter().find(|device| device["name"] == "rxe1").unwrap()["ports"][0];
    assert_eq!((&port["state"], &port["mtu"]), (&"active".into(), &4096.into()));
    let gid =
        port["gids"].as_array().unwrap().iter().find(|gid| gid["address"] == "192.0.2.2").unwrap();
    assert_eq!((&gid["interface"], &gid["kind"]), (&"lab1".into(), &"RoCE v2".into()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_low_limit_and_a_missing_capability_are_named() {
    let limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock,-net_raw"];
    let report = under(&limited, "devices --json").finish().assert(0, "").json();
    assert_eq!(kinds(&report), ["locked_memory", "no_cap_net_raw"]);
}
