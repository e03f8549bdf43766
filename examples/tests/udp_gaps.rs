//! Runs the `udp_gaps` example as a user would.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;
use verbstream::SendQueue;

/// What the example prints after its address, when it is sent `packets`.
async fn report(arguments: &[&str], packets: &[&[u8]]) -> String {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let mut example = Command::new(deps.with_file_name("examples").join("udp_gaps"));
    example.args(arguments).stdout(Stdio::piped()).kill_on_drop(true);
    let mut example = example.spawn().unwrap();
    let mut output = BufReader::new(example.stdout.take().unwrap());
    let (mut first, mut rest) = (String::new(), String::new());
    let run = async {
        output.read_line(&mut first).await.unwrap();
        let tx = SendQueue::connect(first.strip_prefix("listening on ").unwrap()).await.unwrap();
        tx.send_batch(packets).await.unwrap();
        tx.shutdown().await.unwrap();
        output.read_to_string(&mut rest).await.unwrap();
        assert!(example.wait().await.unwrap().success());
    };
    timeout(Duration::from_secs(60), run).await.expect("it hangs");
    rest
}

#[tokio::test]
async fn it_finds_the_gaps_in_its_own_stream() {
    let expected = "gap: 100 to 100\ngap: 500 to 509\n\
                    989 packets, 11 skipped, 0 late, 0 too short\ndropped here: 0\n";
    assert_eq!(report(&[], &[]).await, expected);
}

#[tokio::test]
async fn it_tells_late_short_and_dropped_packets_from_gaps() {
    let [a, b, c, d] = [7_u64, 10, 8, 11].map(u64::to_be_bytes);
    let report = report(&["udp://127.0.0.1:0"], &[&a, &b, &c, b"short", &[0; 9001], &d]).await;
    assert_eq!(report, "gap: 8 to 9\n5 packets, 2 skipped, 1 late, 1 too short\ndropped here: 1\n");
}
