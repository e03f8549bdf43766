//! The checks, and what their two ends say to each other.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use verbstream::{Message, RecvQueue};

/// Nine steps and the exchange of reports stay under a minute, even if each hangs.
pub(super) const STEP_LIMIT: Duration = Duration::from_millis(5500);
/// The bytes that the listening end exposes.
pub(super) const REGION_LEN: usize = 256 << 10;
/// Of a step's name or a report.
const MAX_JSON_LEN: usize = 64 << 10;

/// Each has a connection of its own, whose first message names it. So one fault hides no other.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Connect,
    Sizes,
    LargeMessage,
    ReadAndWrite,
    Atomics,
    Rate,
    Bandwidth,
    Latency,
    /// The last, since it turns the listener into a queue. The reports cross on its connections.
    FanIn,
}

impl Step {
    pub(super) const ALL: [Self; 9] = [
        Self::Connect,
        Self::Sizes,
        Self::LargeMessage,
        Self::ReadAndWrite,
        Self::Atomics,
        Self::Rate,
        Self::Bandwidth,
        Self::Latency,
        Self::FanIn,
    ];

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Connect => "connecting",
            Self::Sizes => "sizes around each MTU",
            Self::LargeMessage => "a large message",
            Self::ReadAndWrite => "remote reads and writes",
            Self::Atomics => "remote atomics",
            Self::Rate => "rate",
            Self::Bandwidth => "bandwidth",
            Self::Latency => "latency",
            Self::FanIn => "fan-in",
        }
    }

    /// What to look at if it gets no answer.
    pub(super) fn remedy_for_silence(self) -> &'static str {
        match self {
            Self::Connect => {
                "check that the peer listens, and that no firewall drops its port, or for RoCE UDP port 4791"
            }
            Self::Sizes | Self::LargeMessage => {
                "give both hosts and every switch between them the same MTU"
            }
            _ => {
                "look for loss in the counters; RoCE needs a lossless class, which --traffic-class chooses"
            }
        }
    }
}

/// Why the listening end cannot do a step.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Refusal {
    pub(super) is_unsupported: bool,
    pub(super) text: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "at the listening end, {}", self.text)
    }
}

impl std::error::Error for Refusal {}

pub(super) async fn in_time<T>(step: Step, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late =
        |_| anyhow!("it did not finish within {STEP_LIMIT:?}; {}", step.remedy_for_silence());
    tokio::time::timeout(STEP_LIMIT, work).await.map_err(late)?
}

pub(super) async fn next(rx: &mut RecvQueue) -> Result<Message> {
    rx.recv().await?.context("the peer ended early; see its output")
}

pub(super) fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    let parsed = (message.len() <= MAX_JSON_LEN).then(|| serde_json::from_slice(message).ok());
    parsed
        .flatten()
        .context("the peer is not `verbstream check` of this version; run that at both ends")
}

/// Fills `bytes` so that each word depends on `seed` and on its place.
pub(super) fn fill(bytes: &mut [u8], seed: u64) {
    for (place, chunk) in (1_u64..).zip(bytes.chunks_mut(8)) {
        chunk.copy_from_slice(&word(seed, place)[..chunk.len()]);
    }
}

pub(super) fn verify(bytes: &[u8], seed: u64, len: usize) -> Result<()> {
    let (words, rest) = bytes.as_chunks::<8>();
    let is_whole = bytes.len() == len
        && (1..).zip(words).all(|(place, found)| *found == word(seed, place))
        && *rest == word(seed, words.len() as u64 + 1)[..rest.len()];
    ensure!(
        is_whole,
        "a message of {len} bytes arrived damaged or out of order; report this, with the output of --json"
    );
    Ok(())
}

fn word(seed: u64, place: u64) -> [u8; 8] {
    (seed ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_any_byte_or_of_the_length_is_found() {
        let mut bytes = [0; 21];
        fill(&mut bytes, 7);
        assert!(verify(&bytes, 7, 21).is_ok() && verify(&bytes[..20], 7, 21).is_err());
        for index in 0..bytes.len() {
            let mut changed = bytes;
            changed[index] ^= 1;
            assert!(verify(&changed, 7, 21).is_err(), "byte {index}");
        }
    }
}
