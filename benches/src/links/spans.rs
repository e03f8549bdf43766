//! Random spans of a large region, into one buffer, `--send-batch` in a call. The client holds the clock.
//!
//! Each span starts with its own offset, which is checked after the last call.

use std::io::IoSlice;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use verbstream::remote::{Access, Descriptor, Region, Span};
use verbstream_workloads::{Job, Outcome, Role, announce};

use super::options::LinkOptions;
use super::rendezvous;

/// The offsets of the spans of each call. The first calls, which are not timed, cover the whole region.
struct Calls {
    places: usize,
    warm: usize,
    offsets: Vec<usize>,
}

impl Calls {
    fn new(job: &Job, options: LinkOptions) -> Self {
        let places = options.region / job.size;
        let [warm, timed] =
            [places, job.count as usize].map(|count| count.next_multiple_of(job.send_batch));
        // An odd factor visits every place of a power of two, in an order that no prefetcher follows.
        let offsets =
            (0..warm + timed).map(|n| n.wrapping_mul(0x9e37_79b9) % places * job.size).collect();
        Self { places, warm, offsets }
    }

    fn fill(&self, job: &Job, region: &mut [u8]) {
        for (place, span) in region.chunks_exact_mut(job.size).enumerate().take(self.places) {
            span.fill(1);
            span[..8].copy_from_slice(&(place * job.size).to_le_bytes());
        }
    }

    /// Gives `call` the buffer and the offsets of each in turn.
    async fn time<B: AsRef<[u8]>, F: Future<Output = Result<B>>>(
        &self,
        job: &Job,
        mut buffer: B,
        mut call: impl FnMut(B, Vec<usize>) -> F,
    ) -> Result<Outcome> {
        let mut start = Instant::now();
        for (index, offsets) in self.offsets.chunks(job.send_batch).enumerate() {
            if index * job.send_batch == self.warm {
                start = Instant::now();
            }
            buffer = call(buffer, offsets.to_vec()).await?;
        }
        let seconds = start.elapsed().as_secs_f64();
        let mut last = buffer
            .as_ref()
            .chunks(job.size)
            .zip(&self.offsets[self.offsets.len() - job.send_batch..]);
        ensure!(
            last.all(|(span, offset)| span[..8] == offset.to_le_bytes() && span[job.size - 1] == 1),
            "a span is damaged"
        );
        Ok(Outcome {
            messages: (self.offsets.len() - self.warm) as u64,
            seconds,
            ..Outcome::default()
        })
    }
}

pub(crate) async fn run(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    let calls = Calls::new(job, options);
    let (mut rx, tx) = super::verbstream::connect(role, address, options).await?.into_split();
    let memory = &tx.remote_memory()?;
    let outcome = if role == Role::Server {
        let mut region = Region::new(options.region)?;
        calls.fill(job, &mut region);
        let exposure =
            memory.expose_shared(&region.into_shared(), 0..options.region, Access::READ).await?;
        tx.send(&exposure.descriptor().to_bytes()).await?;
        rx.recv().await?;
        Outcome::default()
    } else {
        let from = Descriptor::from_bytes(&rx.recv().await?.context("the server ended early")?)?;
        let buffer = memory.pool(1, job.send_batch * job.size).await?.acquire().await;
        let span = |(index, offset)| Span::new(offset as u64, index * job.size, job.size);
        let read = |buffer, offsets: Vec<usize>| async move {
            Ok(memory
                .read_spans(
                    from,
                    &Vec::from_iter(offsets.into_iter().enumerate().map(span)),
                    buffer,
                )
                .await?)
        };
        calls.time(job, buffer, read).await?
    };
    tx.shutdown().await?;
    Ok(outcome)
}

/// The client copies from a region of its own.
pub(crate) async fn run_memcpy(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    if role == Role::Server {
        announce(address);
        return Ok(Outcome::default());
    }
    let (calls, mut region) = (Calls::new(job, options), vec![0; options.region]);
    calls.fill(job, &mut region);
    let copy = |mut buffer: Vec<u8>, offsets: Vec<usize>| {
        buffer
            .chunks_mut(job.size)
            .zip(offsets)
            .for_each(|(span, offset)| span.copy_from_slice(&region[offset..][..job.size]));
        std::future::ready(Ok(std::hint::black_box(buffer)))
    };
    calls.time(job, vec![0; job.send_batch * job.size], copy).await
}

/// The server knows the spans, and writes those of a call when it gets one byte.
pub(crate) async fn run_tcp(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    let (calls, mut stream) =
        (Calls::new(job, options), rendezvous::connect_tcp(role, address).await?);
    if role == Role::Client {
        let stream = &tokio::sync::Mutex::new(stream);
        let read = |mut buffer: Vec<u8>, _| async move {
            let mut stream = stream.lock().await;
            stream.write_u8(0).await?;
            stream.read_exact(&mut buffer).await?;
            Ok(buffer)
        };
        return calls.time(job, vec![0; job.send_batch * job.size], read).await;
    }
    let mut region = vec![0; options.region];
    calls.fill(job, &mut region);
    for offsets in calls.offsets.chunks(job.send_batch) {
        stream.read_u8().await?;
        let mut slices = &mut Vec::from_iter(
            offsets.iter().map(|&offset| IoSlice::new(&region[offset..][..job.size])),
        )[..];
        while !slices.is_empty() {
            let written = stream.write_vectored(slices).await?;
            IoSlice::advance_slices(&mut slices, written);
        }
    }
    Ok(Outcome::default())
}
