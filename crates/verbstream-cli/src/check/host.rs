//! One end's machine: its device, and which of that device's error counters rose.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbstream_verbs::{Device, LockBudget};

use crate::devices::Abilities;

/// Parts of the names that drivers give to counters of faults, loss and congestion.
const TROUBLE: [&str; 16] = [
    "err", "drop", "discard", "retr", "timeout", "out_of", "nak", "rnr", "dup", "seq", "cnp",
    "ecn", "down", "exceed", "overrun", "invalid",
];

/// The value of each such counter, by its device and then its port and name.
#[derive(Clone, Debug)]
pub(super) struct Counters(BTreeMap<(String, String), u64>);

fn entries(folder: PathBuf) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

impl Counters {
    pub(super) fn read() -> Self {
        let mut counters = BTreeMap::new();
        for (device, folder) in entries("/sys/class/infiniband".into()) {
            for (port, folder) in entries(folder.join("ports")) {
                let files = ["counters", "hw_counters"]
                    .into_iter()
                    .flat_map(|kind| entries(folder.join(kind)));
                for (name, file) in files.filter(|(name, _)| {
                    TROUBLE.iter().any(|part| name.to_lowercase().contains(part))
                }) {
                    let value = fs::read_to_string(file)
                        .ok()
                        .and_then(|text| text.trim().parse::<u64>().ok());
                    counters.extend(
                        value.map(|value| ((device.clone(), format!("port {port} {name}")), value)),
                    );
                }
            }
        }
        Self(counters)
    }

    /// Without a `device`, as when connecting failed, those of every device.
    fn risen(&self, device: Option<&str>) -> BTreeMap<String, u64> {
        let risen = Self::read().0.into_iter().filter_map(|(key, now)| {
            let rise = now.checked_sub(*self.0.get(&key)?).filter(|&rise| rise > 0)?;
            device
                .is_none_or(|device| device == key.0)
                .then(|| (format!("{} {}", key.0, key.1), rise))
        });
        risen.collect()
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Host {
    pub(super) version: String,
    pub(super) kernel: String,
    /// In bytes; none if it is unlimited.
    pub(super) locked_memory_limit: Option<u64>,
    /// What can really be locked and why, in words. It decides the windows and pools.
    pub(super) locked_memory: String,
    pub(super) device: Option<String>,
    pub(super) firmware: Option<String>,
    pub(super) abilities: Option<Abilities>,
    pub(super) counters_that_rose: BTreeMap<String, u64>,
}

impl Host {
    pub(super) fn describe(device: Option<&str>, before: &Counters) -> Self {
        let read = |path: &str| {
            Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let budget = LockBudget::now();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: read("/proc/sys/kernel/osrelease").unwrap_or_default(),
            locked_memory_limit: budget.limit.map(|limit| limit as u64),
            locked_memory: budget.to_string(),
            device: device.map(str::to_owned),
            firmware: device.and_then(|name| read(&format!("/sys/class/infiniband/{name}/fw_ver"))),
            abilities: device.and_then(|name| Abilities::of(&Device::open(name).ok()?)),
            counters_that_rose: before.risen(device),
        }
    }
}

/// Waits up to a second for closed connections to unlock their memory, which a fan-in queue may
/// need. They do so on another thread, and nothing tells when.
pub(super) async fn unlocked() {
    for _ in 0..100 {
        if LockBudget::now().pinned == 0 {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
