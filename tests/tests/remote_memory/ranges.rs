//! Calls that a descriptor rules out, and calls that cover no bytes.

use verbstream::remote::{Access, BufferPool, Descriptor};
use verbstream::{ErrorKind, Result};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    a_bad_read_or_write_fails_alone,
    empty_operations_succeed_anywhere_in_a_region_and_touch_nothing,
);
every_way!(
    roce:
    a_bad_atomic_or_immediate_write_fails_alone,
);

const LEN: u64 = 64;

#[derive(Clone, Copy, Debug)]
enum Call {
    Read,
    Write,
    WriteWithImmediate,
    CompareAndSwap,
    FetchAdd,
}

impl Call {
    fn right(self) -> Access {
        match self {
            Self::Read => Access::READ,
            Self::Write | Self::WriteWithImmediate => Access::WRITE,
            Self::CompareAndSwap | Self::FetchAdd => Access::ATOMIC,
        }
    }

    /// Each covers 8 bytes.
    async fn make(self, side: &Side, pool: &BufferPool, at: Descriptor, offset: u64) -> Result<()> {
        let (memory, buffer) = (&side.memory, pool.try_acquire().expect("the buffer was lost"));
        match self {
            Self::Read => memory.read(at, offset, buffer).await.map(drop),
            Self::Write => memory.write(at, offset, buffer).await.map(drop),
            Self::WriteWithImmediate => {
                memory.write_with_immediate(at, offset, buffer, 1).await.map(drop)
            }
            Self::CompareAndSwap => memory.compare_and_swap(at, offset, 0, 1).await.map(drop),
            Self::FetchAdd => memory.fetch_add(at, offset, 1).await.map(drop),
        }
    }
}

/// Makes `call` on a region with only `other_rights`, and past the end of one with its own.
async fn expect_to_fail_alone(way: Way, call: Call, other_rights: Access) {
    let (client, mut server) = way.pair().await;
    let open = server.expose(LEN as usize, call.right()).await;
    let closed = server.expose(LEN as usize, other_rights).await;
    let pool = client.memory.pool(1, 8).await.unwrap();
    let (right, bounds) = (format!("Access::{:?}", call.right()), "region's 64 bytes");
    // Barely past the end; beyond it; and wrapping round to the start, or to just before it.
    let past_the_end = [LEN - 7, LEN, 1 << 32, u64::MAX - 7, u64::MAX];
    let cases = past_the_end.map(|offset| (&open, offset, bounds));
    for (exposure, offset, advice) in cases.into_iter().chain([(&closed, 0, &*right)]) {
        let error = call.make(&client, &pool, exposure.descriptor(), offset).await.unwrap_err();
        let range = format!("8 bytes at offset {offset}");
        assert_error(&error, ErrorKind::RemoteAccess, &[&range, advice]);
        assert!(!error.is_fatal(), "{call:?}: {error}");
        assert_eq!(contents(exposure), patterned(0, LEN as usize));
    }
    queue(&client.tx, 0..1).await;
    expect_numbers(&mut server.rx, 0..1).await;
    call.make(&client, &pool, open.descriptor(), LEN - 8).await.unwrap();
}

async fn a_bad_read_or_write_fails_alone(way: Way) {
    expect_to_fail_alone(way, Call::Read, Access::WRITE).await;
    expect_to_fail_alone(way, Call::Write, Access::READ).await;
}

async fn a_bad_atomic_or_immediate_write_fails_alone(way: Way) {
    expect_to_fail_alone(way, Call::WriteWithImmediate, Access::READ | Access::ATOMIC).await;
    expect_to_fail_alone(way, Call::CompareAndSwap, Access::READ | Access::WRITE).await;
    expect_to_fail_alone(way, Call::FetchAdd, Access::READ | Access::WRITE).await;
}

async fn empty_operations_succeed_anywhere_in_a_region_and_touch_nothing(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(512, Access::READ | Access::WRITE).await;
    let (memory, target) = (&client.memory, exposure.descriptor());
    // Leaves this buffer's address in every slot of the send queue.
    let mut bystander = client.buffer(&patterned(0, 512)).await;
    for _ in 0..300 {
        bystander = memory.write(target, 0, bystander).await.unwrap();
    }
    bystander.fill(1);
    let mut empty = client.buffer(&[2; 8]).await;
    empty.set_len(0).unwrap();
    for offset in [0, 100, 512] {
        empty = memory.read(target, offset, empty).await.unwrap();
        empty = memory.write(target, offset, empty).await.unwrap();
    }
    empty.set_len(8).unwrap();
    assert_eq!((&bystander[..], &empty[..]), (&[1; 512][..], &[2; 8][..]));
    assert_eq!(contents(&exposure), patterned(0, 512));
}
