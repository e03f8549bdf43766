//! rdma-core's own programs, unmodified, each against our other end.

use std::net::Ipv6Addr;
use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use verbstream::plain::Details;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::plain;

lab_tests!(rdma_client_is_answered, rdma_server_answers);
lab_tests!(roce: ibv_rc_pingpong_is_answered);

fn start(program: &str, arguments: &str) -> Child {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).stdout(Stdio::piped()).kill_on_drop(true);
    command.spawn().unwrap()
}

async fn assert_prints(child: Child, text: &str) {
    let output = child.wait_with_output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains(text), "{}: {printed}", output.status);
}

async fn rdma_client_is_answered() {
    let listener = plain().listen(Transport::Rdma.free_address()).await.unwrap();
    let port = listener.local_addr().port().unwrap();
    let client = start("rdma_client", &format!("-s {} -p {port}", lab::server_ip()));
    let End { mut rx, tx } = listener.accept().await.unwrap().into();
    assert_eq!(rx.recv().await.unwrap().unwrap().len(), 16);
    tx.send(&[1; 16]).await.unwrap();
    expect_end(&mut rx).await;
    assert_prints(client, "rdma_client: end 0").await;
}

async fn rdma_server_answers() {
    let free = Transport::Rdma.listen().await.local_addr();
    let server =
        start("rdma_server", &format!("-s {} -p {}", lab::server_ip(), free.port().unwrap()));
    // It prints nothing once it listens, so a refusal is the only sign that it does not yet.
    let End { mut rx, tx } = loop {
        match Transport::Rdma.client(plain()).connect(&free).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            connected => break connected.unwrap().into(),
        }
    };
    tx.send(&[1; 16]).await.unwrap();
    assert_eq!(rx.recv().await.unwrap().unwrap().len(), 16);
    expect_end(&mut rx).await;
    assert_prints(server, "rdma_server: end 0").await;
}

/// Its exchange is `LID:QPN:PSN:GID` in hexadecimal with a closing zero byte, the client's first.
async fn ibv_rc_pingpong_is_answered() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let client =
        start("ibv_rc_pingpong", &format!("-d rxe0 -g 1 -m 512 -n 100 -e -p {port} 127.0.0.1"));
    let (mut socket, mut line) = (listener.accept().await.unwrap().0, [0; 52]);
    socket.read_exact(&mut line).await.unwrap();
    let fields = str::from_utf8(&line[..51]).unwrap().split(':');
    let fields: Vec<_> = fields.map(|field| u128::from_str_radix(field, 16).unwrap()).collect();
    let mut theirs = Details::new(fields[1] as u32, fields[0] as u16, fields[3].to_be_bytes());
    (theirs.psn, theirs.mtu) = (fields[2] as u32, Some(512));

    let endpoint = Config::new().device("rxe1").endpoint().await.unwrap();
    let Details { lid, qp_num, psn, gid, .. } = endpoint.details();
    let End { mut rx, tx } = endpoint.connect(theirs).await.unwrap().into();
    let ours = format!("{lid:04x}:{qp_num:06x}:{psn:06x}:{:032x}\0", Ipv6Addr::from(gid).to_bits());
    socket.write_all(ours.as_bytes()).await.unwrap();
    for _ in 0..100 {
        let ping = rx.recv().await.unwrap().unwrap();
        assert_eq!(ping.len(), 4096);
        tx.send(&ping).await.unwrap();
    }
    assert_prints(client, "100 iters").await;
}
