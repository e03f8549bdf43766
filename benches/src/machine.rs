//! The cores that the workers get, and the CPU time that they use.

use std::fs;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// Where the two ends run.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Cores {
    pub(crate) server: usize,
    pub(crate) client: Vec<usize>,
}

impl Cores {
    /// The cores asked for, or else the first two allowed.
    pub(crate) fn choose(asked: &[usize]) -> Result<Self> {
        let mask = sched_getaffinity(None)?;
        let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
        let chosen = if asked.is_empty() { &allowed[..allowed.len().min(2)] } else { asked };
        ensure!(chosen.iter().all(|cpu| allowed.contains(cpu)), "--cpus must be among {allowed:?}");
        match chosen {
            [server, client @ ..] if !client.is_empty() => {
                Ok(Self { server: *server, client: client.to_vec() })
            }
            _ => bail!("the benchmark needs two cores, one for each end"),
        }
    }
}

/// What a figure was measured on.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Machine {
    pub(crate) processor: String,
    pub(crate) kernel: String,
    pub(crate) in_lab: bool,
    pub(crate) cores: Cores,
}

impl Machine {
    pub(crate) fn describe(cores: Cores, in_lab: bool) -> Result<Self> {
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let model = processors.lines().find(|line| line.starts_with("model name"));
        let model = model.and_then(|line| line.split_once(':')).map(|(_, name)| name.trim());
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().into();
        Ok(Self {
            processor: model.unwrap_or(std::env::consts::ARCH).into(),
            kernel,
            in_lab,
            cores,
        })
    }
}

/// The user and system time of all the children that have been waited for.
#[allow(unsafe_code)]
pub(crate) fn children_cpu_time() -> Duration {
    // SAFETY: `rusage` is integers, valid when zero, and the call writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
