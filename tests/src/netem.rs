//! Slowing, delaying or cutting one direction of the lab's link.

use std::process::Command;
use std::time::Duration;

use crate::lab;

/// A netem rule, in force until this is dropped.
#[derive(Debug)]
#[must_use = "dropping it mends the link"]
pub struct Netem(&'static str);

impl Netem {
    /// Applies `rule` to what leaves `interface`: `lab0` is the client's, and `lab1` the server's.
    pub fn on(interface: &'static str, rule: &str) -> Self {
        lab::configure(&Self::applying(interface, rule));
        Self(interface)
    }

    /// The script that applies `rule`. It goes below a root that stays, since a packet sent while the
    /// root is swapped fails its Soft-RoCE queue pair. If that is rdma_cm's, nobody connects again.
    ///
    /// Behind any root, a packet may leave from another processor than the one before it, and overtake
    /// that. So one processor receives them all, with room for all that it may fall behind.
    pub fn applying(interface: &str, rule: &str) -> String {
        format!(
            "tc qdisc show dev {interface} root | grep -q prio || {{
                 sysctl -qw net.core.netdev_max_backlog=65536
                 for n in 0 1; do echo 1 >/sys/class/net/lab$n/queues/rx-0/rps_cpus; done
                 tc qdisc add dev {interface} root handle 1: prio bands 2 priomap 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
             }}
             tc qdisc add dev {interface} parent 1:1 netem {rule}\n"
        )
    }

    /// Waits until the rule has passed on `len` bytes, which shows that a transfer has begun.
    pub async fn has_passed(&self, len: usize) {
        while self.passed() < len {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    fn passed(&self) -> usize {
        let shown = Command::new("tc").args(["-s", "qdisc", "show", "dev", self.0]).output();
        let shown = String::from_utf8(shown.unwrap().stdout).unwrap();
        let mut words = shown
            .split_whitespace()
            .skip_while(|&word| word != "netem")
            .skip_while(|&word| word != "Sent");
        words.nth(1).expect("tc shows a count").parse().unwrap()
    }
}

impl Drop for Netem {
    fn drop(&mut self) {
        lab::configure(&format!("tc qdisc del dev {} parent 1:1", self.0));
    }
}
