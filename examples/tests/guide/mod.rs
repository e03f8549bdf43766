//! The programs of the guide, run as its reader would.

use tokio::time::timeout;
use verbstream::{Connection, ErrorKind};

use crate::support::{DEADLINE, Server, output};

fn shm(name: &str) -> String {
    format!("shm://guide-{name}-{}", std::process::id())
}

async fn last_line(mut server: Server) -> String {
    let line = server.output.next_line().await.unwrap().unwrap();
    assert!(server.process.wait().await.unwrap().success());
    line
}

#[test]
fn the_listings_are_the_programs() {
    let page = include_str!("../../../docs/guide/getting-started.md");
    let listings: Vec<_> =
        page.split("```rust\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    let programs = [
        include_str!("../../guide/first_server.rs"),
        include_str!("../../guide/first_client.rs"),
        include_str!("../../guide/client.rs"),
        include_str!("../../guide/server.rs"),
    ];
    // The page leaves out each file's opening comment.
    assert_eq!(listings, programs.map(|program| program.split_once("\n\n").unwrap().1));
}

#[tokio::test]
async fn the_first_server_answers_either_client() {
    let steps = async {
        let server = Server::start("guide_first_server", &[&shm("first")]).await;
        assert_eq!(output("guide_first_client", &server.addr).await, "HELLO\nWORLD\n");
        assert!(last_line(server).await.starts_with("requests: 2,"));

        let server = Server::start("guide_first_server", &[&shm("second")]).await;
        let printed = output("guide_client", &server.addr).await;
        assert_eq!(printed, "connected over shm\n1000000 replies\n");
        assert!(last_line(server).await.starts_with("requests: 1000000,"));
    };
    timeout(DEADLINE, steps).await.expect("it hangs");
}

#[tokio::test]
async fn the_second_server_answers_two_transports_at_once() {
    let steps = async {
        let mut server = Server::start("guide_server", &["auto://127.0.0.1:0"]).await;
        let tcp = server.addr.replace("auto://", "tcp://");
        let printed =
            tokio::join!(output("guide_client", &server.addr), output("guide_client", &tcp));
        assert_eq!(printed.0, "connected over shm\n1000000 replies\n");
        assert_eq!(printed.1, "connected over tcp\n1000000 replies\n");
        server.interrupt().await;
        assert_eq!(last_line(server).await, "requests: 2000000");
    };
    timeout(DEADLINE, steps).await.expect("it hangs");
}

#[tokio::test]
async fn a_stopping_server_answers_what_was_sent_and_then_ends() {
    let steps = async {
        let mut server = Server::start("guide_server", &[&shm("stop")]).await;
        let (mut rx, tx) = Connection::connect(&server.addr).await.unwrap().into_split();
        tx.send(b"early").await.unwrap();
        server.interrupt().await;
        assert_eq!(rx.recv().await.unwrap().unwrap(), "EARLY");
        assert!(rx.recv().await.unwrap().is_none());
        assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::PeerClosed);
        assert_eq!(last_line(server).await, "requests: 1");
    };
    timeout(DEADLINE, steps).await.expect("it hangs");
}
