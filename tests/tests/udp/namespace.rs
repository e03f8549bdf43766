//! Runs a test in a network namespace of its own, from which nothing can leave.

use std::process::Command;

use verbstream_tests::{Flavor, run};

const INSIDE: &str = "VERBSTREAM_TEST_IN_NAMESPACE";

/// Two links that lead nowhere, `eth0` and `eth1`, with no route to any group.
const SETUP: [&str; 12] = [
    "link set lo up",
    "link add eth0 type veth peer name eth0-end",
    "link add eth1 type veth peer name eth1-end",
    "address add 192.0.2.1/24 dev eth0",
    "address add 192.0.2.2/24 dev eth0",
    "address add 198.51.100.1/24 dev eth1",
    "address add fd00::1/64 dev eth0 nodad",
    "address add fd00::2/64 dev eth0 nodad",
    "link set eth0-end up",
    "link set eth1-end up",
    "link set eth0 up",
    "link set eth1 up",
];

pub(crate) fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.expect("install iproute2").success(), "ip {arguments}");
}

/// Starts the calling test again under `unshare`, and runs `test` there.
pub(crate) fn in_namespace(name: &str, test: impl Future<Output = ()> + Send + 'static) {
    if std::env::var_os(INSIDE).is_some() {
        SETUP.into_iter().for_each(ip);
        // The kernel adds its own a moment after the link comes up.
        ip("-6 route add multicast ff00::/8 dev eth0 table local metric 1");
        return run(Flavor::CurrentThread, test);
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "--mount"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", name.strip_prefix("udp::").unwrap()])
        .env(INSIDE, "1")
        .output()
        .expect("install util-linux");
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

/// Makes a test of each named `async fn()`.
macro_rules! each_in_a_namespace {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn namespace() {
                let name = concat!(module_path!(), "::namespace");
                $crate::namespace::in_namespace(name, super::$test());
            }
        }
    )+};
}

pub(crate) use each_in_a_namespace;
