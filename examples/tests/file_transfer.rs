//! Runs the two ends of the `file_transfer` example, as a user would.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::{fs, time};

const DEADLINE: Duration = Duration::from_secs(60);

fn example(role: &str, addr: &str, file: &Path) -> Command {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let mut command = Command::new(deps.with_file_name("examples").join("file_transfer"));
    command.args([role, addr]).arg(file).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

async fn transfer(contents: &[u8]) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let [original, copy] = ["original", "copy"].map(|name| folder.join(name));
    fs::write(&original, contents).await.unwrap();

    let mut server = example("serve", "rdma://192.0.2.2:0", &original).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await;
    let line = line.unwrap().expect("the server did not start");
    let addr = line.strip_prefix("listening on ").unwrap();
    let client = example("fetch", addr, &copy).output().await.unwrap();
    assert!(client.status.success(), "{}", String::from_utf8_lossy(&client.stderr));
    assert!(server.wait().await.unwrap().success());

    assert!(fs::read(&copy).await.unwrap() == contents);
    let hex: String = Sha256::digest(contents).iter().map(|byte| format!("{byte:02x}")).collect();
    let report = format!("{} bytes, SHA-256 {hex}\n", contents.len());
    assert_eq!(String::from_utf8_lossy(&client.stdout), report);
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn a_file_arrives_whole_with_its_checksum() {
    // More parts than are exposed at once, and a last read that is short.
    let large: Vec<u8> = (0..1_400_001_u32).flat_map(u32::to_le_bytes).collect();
    for contents in [&large[..], b""] {
        time::timeout(DEADLINE, transfer(contents)).await.expect("it hangs");
    }
}
