//! A link that holds bytes long after the device has taken them.

use verbstream::ErrorKind;
use verbstream::remote::Access;
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    a_write_returns_once_its_bytes_are_in_place,
    a_refusal_that_comes_late_still_fails_the_write,
    a_cancelled_write_is_not_sent_from_a_reused_buffer,
);
lab_tests!(
    iwarp:
    a_read_never_sees_a_region_after_it_was_given_back,
);

async fn a_write_returns_once_its_bytes_are_in_place() {
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(16 * KIB, Access::WRITE).await;
    let mut buffer = client.buffer(&[0; 16 * KIB]).await;
    let _link = Netem::on("lab0", "rate 10mbit delay 20ms");
    for n in 1..=5 {
        buffer.fill(n);
        buffer = client.memory.write(exposure.descriptor(), 0, buffer).await.unwrap();
        assert!(contents(&exposure) == [n; 16 * KIB], "write {n} has not arrived");
    }
}

async fn a_refusal_that_comes_late_still_fails_the_write() {
    for len in [1, MIB] {
        let (client, server) = Way::RDMA.pair().await;
        let exposure = server.expose(len, Access::WRITE).await;
        let (target, buffer) = (exposure.descriptor(), client.buffer(&vec![1; len]).await);
        let buffer = client.memory.write(target, 0, buffer).await.unwrap();
        exposure.revoke().await.unwrap();
        let _link = Netem::on("lab0", "delay 20ms");
        let error = client.memory.write(target, 0, buffer).await.unwrap_err();
        assert_error(&error, ErrorKind::RemoteAccess, &["write", "revoked"]);
    }
}

async fn a_cancelled_write_is_not_sent_from_a_reused_buffer() {
    const LEN: usize = 128 * KIB;
    let (client, mut server) = Way::RDMA.pair().await;
    let exposure = server.expose(LEN, Access::WRITE).await;
    let pool = client.memory.pool(1, LEN).await.unwrap();
    let _link = Netem::on("lab0", "rate 10mbit");
    let mut buffer = pool.acquire().await;
    buffer.fill(1);
    poll_once(client.memory.write(exposure.descriptor(), 0, buffer)).await;
    pool.acquire().await.fill(2);
    queue(&client.tx, 0..1).await;
    expect_numbers(&mut server.rx, 0..1).await;
    assert!(contents(&exposure) == [1; LEN]);
}

/// Soft-iWARP answers a read with the region's own pages, which TCP keeps until they have arrived.
async fn a_read_never_sees_a_region_after_it_was_given_back() {
    const LEN: usize = 32 * KIB;
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(LEN, Access::READ).await;
    let (target, buffer) = (exposure.descriptor(), client.buffer(&[0; LEN]).await);
    let link = Netem::on("lab1", "rate 100kbit");
    let give_back = async {
        link.has_passed(KIB).await;
        let mut region = exposure.revoke().await.unwrap();
        region.fill(1);
        region
    };
    let (read, _region) = tokio::join!(client.memory.read(target, 0, buffer), give_back);
    assert!(*read.unwrap() == *patterned(0, LEN));
}
