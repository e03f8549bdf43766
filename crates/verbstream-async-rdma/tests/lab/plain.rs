//! Plain mode against async-rdma in raw mode, for each way that async-rdma connects.

use std::net::SocketAddr;

use async_rdma::{ConnectionType, LocalMrReadAccess, Rdma};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use verbstream::plain::Details;
use verbstream::{Config, Connection};
use verbstream_tests::lab::{client_ip, server_ip};
use verbstream_tests::{expect_numbers, patterned};

use crate::support::{
    CLIENT_DEVICE, SERVER_DEVICE, builder, device_tests, layout, registered, send_raw,
};

device_tests!(MultiThread:
    an_async_rdma_client_connects_through_tcp,
    an_async_rdma_server_is_reached_through_tcp,
    an_async_rdma_client_connects_through_rdma_cm,
);

/// async-rdma's listeners cannot tell a port that they have picked. The lab has no other user.
const PORT: u16 = 7471;
/// Around async-rdma's path MTU of 512, and several packets of any.
const LENGTHS: [usize; 7] = [1, 64, 511, 512, 513, 4097, LONGEST];
const LONGEST: usize = 16 << 10;
/// More than our 128 receives, so that each is posted again.
const BURST: u64 = 300;

async fn read_details(socket: &mut TcpStream) -> Details {
    let (qp_num, lid) = (socket.read_u32_le().await.unwrap(), socket.read_u16_le().await.unwrap());
    let mut details = Details::new(qp_num, lid, [0; 16]);
    socket.read_exact(&mut details.gid).await.unwrap();
    details.mtu = Some(512);
    details
}

async fn write_details(socket: &mut TcpStream, details: &Details) {
    let bytes = [&details.qp_num.to_le_bytes()[..], &details.lid.to_le_bytes(), &details.gid];
    socket.write_all(&bytes.concat()).await.unwrap();
}

async fn an_async_rdma_client_connects_through_tcp() {
    let listener = TcpListener::bind((server_ip(), 0)).await.unwrap();
    let theirs = builder(CLIENT_DEVICE).set_raw(true).connect(listener.local_addr().unwrap());
    let ours = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let endpoint =
            Config::new().plain().local_addr(server_ip().into()).endpoint().await.unwrap();
        let own = endpoint.details();
        let connection = endpoint.connect(read_details(&mut socket).await).await.unwrap();
        write_details(&mut socket, &own).await;
        connection
    };
    let (theirs, ours) = tokio::join!(theirs, ours);
    talk(ours, theirs.unwrap()).await;
}

async fn an_async_rdma_server_is_reached_through_tcp() {
    let address = SocketAddr::from((server_ip(), PORT));
    let theirs = builder(SERVER_DEVICE).set_raw(true).listen(address);
    let ours = async {
        let endpoint =
            Config::new().plain().local_addr(client_ip().into()).endpoint().await.unwrap();
        let mut socket = TcpStream::connect(address).await.unwrap();
        write_details(&mut socket, &endpoint.details()).await;
        endpoint.connect(read_details(&mut socket).await).await.unwrap()
    };
    // The server binds in its first poll.
    let (theirs, ours) = tokio::join!(biased; theirs, ours);
    talk(ours, theirs.unwrap()).await;
}

async fn an_async_rdma_client_connects_through_rdma_cm() {
    let listener =
        Config::new().plain().listen(format!("rdma://{}:{PORT}", server_ip())).await.unwrap();
    // async-rdma names no source address, which puts it on the server's device. It blocks while it
    // connects, and passes these strings to C as they are.
    let theirs = tokio::task::spawn_blocking(|| {
        let builder = builder(SERVER_DEVICE).set_raw(true).set_conn_type(ConnectionType::RCCM);
        let (node, service) = (format!("{}\0", server_ip()), format!("{PORT}\0"));
        tokio::runtime::Handle::current().block_on(builder.cm_connect(&node, &service)).unwrap()
    });
    let (theirs, ours) = tokio::join!(theirs, listener.accept());
    talk(ours.unwrap(), theirs.unwrap()).await;
}

/// Messages of many lengths, immediate data and a burst, in each direction.
async fn talk(ours: Connection, theirs: Rdma) {
    let (mut rx, tx) = ours.into_split();

    for len in LENGTHS {
        let mut message = patterned(len as u64, len);
        send_raw(&theirs, &message).await;
        let got = rx.recv().await.unwrap().unwrap();
        assert!(*got == *message && got.immediate().is_none(), "{len} bytes from async-rdma");

        let (got, sent) =
            tokio::join!(biased; theirs.receive_raw(layout(LONGEST)), tx.send(&message));
        sent.unwrap();
        message.resize(LONGEST, 0);
        assert!(*got.unwrap().as_slice() == message, "{len} bytes to async-rdma");
    }

    let number: u32 = 0x0102_0304;
    theirs.send_raw_with_imm(&registered(&theirs, b"ping"), number.to_be()).await.unwrap();
    let got = rx.recv().await.unwrap().unwrap();
    assert_eq!((&*got, got.immediate()), (&b"ping"[..], Some(number)));
    tx.send_with_immediate(b"pong", number).await.unwrap();
    let (got, immediate) = theirs.receive_raw_with_imm(layout(4)).await.unwrap();
    assert_eq!((*got.as_slice(), immediate.map(u32::from_be)), (&b"pong"[..], Some(number)));

    let send = async {
        for n in 0..BURST {
            send_raw(&theirs, &patterned(n, 64)).await;
        }
    };
    tokio::join!(send, expect_numbers(&mut rx, 0..BURST));

    // These find no receive at first, and must wait: through rdma_cm, for 0.65 s each time.
    tx.send_batch((0..16).map(|n| patterned(n, 64))).await.unwrap();
    for first in [0, 8] {
        let receives = join_all((0..8).map(|_| theirs.receive_raw(layout(64)))).await;
        for (n, got) in (first..).zip(receives) {
            assert_eq!(*got.unwrap().as_slice(), patterned(n, 64));
        }
    }
    tx.flush().await.unwrap();
}
