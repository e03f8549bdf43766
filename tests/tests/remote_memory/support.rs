//! Two ends with remote memory, and regions whose damage shows.

use verbstream::remote::{Access, Buffer, Descriptor, Exposure, Region, RemoteMemory};
use verbstream::{Config, RecvQueue, SendQueue};
use verbstream_tests::*;

/// Makes a test of each `async fn(Way)` for every way. After `roce:`, iWARP is left out.
macro_rules! every_way {
    (roce: $($test:ident),+ $(,)?) => { every_way!(@ "needs a RoCE device", $($test),+); };
    ($($test:ident),+ $(,)?) => { every_way!(@ "needs an RDMA device", $($test),+); };
    (@ $reason:literal, $($test:ident),+) => {$(
        mod $test {
            every_way!(# $test, mapped: Shm, false, CurrentThread);
            every_way!(# $test, mapped_multi_thread: Shm, false, MultiThread);
            every_way!(# $test, shm_served: Shm, true, MultiThread);
            every_way!(# $test, tcp: Tcp, true, CurrentThread);
            every_way!(# $test, tls: Tls, true, MultiThread);
            every_way!(# $test, #[ignore = $reason] rdma: Rdma, false, CurrentThread);
            every_way!(# $test, #[ignore = $reason] rdma_multi_thread: Rdma, false, MultiThread);
        }
    )+};
    (# $test:ident, $(#[$ignore:meta])? $name:ident: $transport:ident, $is_served:literal, $flavor:ident) => {
        #[test]
        $(#[$ignore])?
        fn $name() {
            let way = crate::support::Way { transport: verbstream_tests::Transport::$transport, is_served: $is_served };
            verbstream_tests::run(verbstream_tests::Flavor::$flavor, super::$test(way));
        }
    };
}

/// How a peer reaches memory.
#[derive(Clone, Copy)]
pub(crate) struct Way {
    pub(crate) transport: Transport,
    /// The owner's runtime takes part.
    pub(crate) is_served: bool,
}

impl Way {
    pub(crate) const RDMA: Self = Self { transport: Transport::Rdma, is_served: false };

    /// A peer whose payloads are copied is trusted no more than another user.
    pub(crate) fn config(self, config: Config) -> Config {
        if self.is_served && self.transport == Transport::Shm {
            config.copy_payloads(true)
        } else {
            config
        }
    }

    pub(crate) fn is_iwarp(self) -> bool {
        self.transport == Transport::Rdma && lab::is_iwarp()
    }

    pub(crate) async fn pair(self) -> (Side, Side) {
        self.pair_with(narrow()).await
    }

    pub(crate) async fn pair_with(self, config: Config) -> (Side, Side) {
        let (client, server) = self.transport.pair_with(self.config(config)).await;
        (client.into(), server.into())
    }
}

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

/// A client that has spent all its credit, on immediate data of 0, and a region that it may use.
pub(crate) async fn without_credit() -> (Side, Side, Exposure) {
    let (client, server) = Way::RDMA.pair_with(Config::new().queue_depth(1)).await;
    let exposure = server.expose(8, Access::READ | Access::WRITE).await;
    client.notify(exposure.descriptor(), 0).await.unwrap();
    (client, server, exposure)
}

pub(crate) fn contents(exposure: &Exposure) -> Vec<u8> {
    let mut bytes = vec![0; exposure.descriptor().len() as usize];
    exposure.read_at(0, &mut bytes).unwrap();
    bytes
}
