//! Two ends with remote memory, and regions whose damage shows.

use verbstream::remote::{Access, Buffer, Descriptor, Exposure, Region, RemoteMemory};
use verbstream::{Config, RecvQueue, SendQueue};
use verbstream_tests::*;

pub(crate) struct Side {
    pub(crate) rx: RecvQueue,
    pub(crate) tx: SendQueue,
    pub(crate) memory: RemoteMemory,
}

impl From<End> for Side {
    fn from(End { rx, tx }: End) -> Self {
        Self { memory: tx.remote_memory().unwrap(), rx, tx }
    }
}

impl Side {
    /// Exposes `patterned(0, len)`.
    pub(crate) async fn expose(&self, len: usize, access: Access) -> Exposure {
        let mut region = Region::new(len).unwrap();
        region.copy_from_slice(&patterned(0, len));
        self.memory.expose(region, access).await.unwrap()
    }

    pub(crate) async fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.memory.pool(1, contents.len().max(1)).await.unwrap().acquire().await;
        buffer.set_len(contents.len()).unwrap();
        buffer.copy_from_slice(contents);
        buffer
    }

    /// Writes nothing but immediate data.
    pub(crate) async fn notify(&self, to: Descriptor, immediate: u32) -> verbstream::Result<()> {
        self.memory.write_with_immediate(to, 0, self.buffer(&[]).await, immediate).await.map(drop)
    }
}

pub(crate) async fn pair() -> (Side, Side) {
    pair_with(narrow()).await
}

pub(crate) async fn pair_with(config: Config) -> (Side, Side) {
    let (client, server) = Transport::Rdma.pair_with(config).await;
    (client.into(), server.into())
}

/// A client that has spent all its credit, on immediate data of 0, and a region that it may use.
pub(crate) async fn without_credit() -> (Side, Side, Exposure) {
    let (client, server) = pair_with(Config::new().queue_depth(1)).await;
    let exposure = server.expose(8, Access::READ | Access::WRITE).await;
    client.notify(exposure.descriptor(), 0).await.unwrap();
    (client, server, exposure)
}

pub(crate) fn contents(exposure: &Exposure) -> Vec<u8> {
    let mut bytes = vec![0; exposure.descriptor().len() as usize];
    exposure.read_at(0, &mut bytes).unwrap();
    bytes
}
