//! Uses a `CompletionStream` by itself, and handles send completions only once enough have piled up.
//!
//! It sends to itself, given the IP address of one of this machine's RDMA interfaces:
//!
//! ```sh
//! cargo run -p verbstream-cq --features verbs --example send_completions -- ADDRESS
//! ```

mod loopback;

use std::collections::VecDeque;
use std::process::ExitCode;
use std::sync::Arc;

use loopback::Result;
use verbstream_cq::{CompletionStream, VerbsSource};
use verbstream_verbs::{
    Buffer, Capacity, CmId, CompletionChannel, CompletionQueue, Memory, ProtectionDomain,
    QueuePair, Signal,
};

const MESSAGES: usize = 256;
const MESSAGE_LEN: usize = 64;
/// How many send completions are worth handling together.
const PILE: usize = 32;
/// Two piles, so that the device has work while one is handled.
const SEND_BUFFERS: usize = 2 * PILE;

struct End {
    queue_pair: QueuePair,
    completions: CompletionStream<VerbsSource>,
    domain: ProtectionDomain,
}

impl End {
    fn new(id: &CmId) -> Result<Self> {
        let capacity = Capacity::new(SEND_BUFFERS as u32, MESSAGES as u32);
        let device = id.device()?;
        let domain = ProtectionDomain::new(&device)?;
        let channel = CompletionChannel::new(&device)?;
        let queue = CompletionQueue::with_channel(&channel, capacity.sends + capacity.receives)?;
        let queue_pair = QueuePair::new(id, &domain, &queue, &queue, capacity)?;
        let completions = CompletionStream::new(VerbsSource::new(queue, channel)?);
        Ok(Self { queue_pair, completions, domain })
    }

    fn buffers(&self, count: usize) -> Result<VecDeque<Buffer>> {
        let memory = Arc::new(Memory::new(count * MESSAGE_LEN)?);
        Ok(self.domain.register(memory)?.into_buffers(count)?)
    }
}

async fn send_all(sender: &mut End) -> Result<()> {
    let mut free = sender.buffers(SEND_BUFFERS)?;
    let (mut posted, mut completed) = (0, 0);
    while completed < MESSAGES {
        free.truncate(MESSAGES - posted);
        posted += sender.queue_pair.post_sends(&mut free, Signal::Each)?;

        // This counts completions without taking any. The last pile may be a small one.
        let waiting = sender.completions.wait_for(PILE.min(posted - completed)).await?;

        let pile = sender.completions.try_next_batch(waiting)?;
        for completion in &pile {
            if !completion.status().is_success() {
                return Err(format!("a send failed: {}", completion.status()).into());
            }
            free.extend(sender.queue_pair.complete(completion));
        }
        completed += pile.len();
        println!("handled {} send completions, {completed} of {MESSAGES}", pile.len());
    }
    Ok(())
}

async fn run() -> Result<()> {
    let address = std::env::args().nth(1).and_then(|argument| argument.parse().ok());
    let address = address.ok_or("give the IP address of an interface that `rdma link` lists")?;
    let (mut sender, mut receiver) = loopback::connect(address, address, End::new).await?;
    // A receive for every message, so that this example needs no flow control.
    receiver.queue_pair.post_receives(&mut receiver.buffers(MESSAGES)?)?;
    send_all(&mut sender).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("send_completions: {error}");
            ExitCode::FAILURE
        }
    }
}
