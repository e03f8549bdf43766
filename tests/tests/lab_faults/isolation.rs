//! Runs a test in a process of its own, and puts the lab back however that ends.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use tempfile::NamedTempFile;
use verbstream_tests::{Flavor, lab};

use crate::child;
use crate::ends::Kind;

/// Set in the inner process, to the script that undoes its changes.
const UNDO: &str = "LAB_FAULTS_UNDO";

/// `path` is the test's, from the name of the crate.
pub(crate) fn run<F>(path: &str, flavor: Flavor, kind: Kind, test: fn(Kind) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    if let Some(role) = child::role() {
        return verbstream_tests::run(Flavor::CurrentThread, role.play(kind));
    }
    if env::var_os(UNDO).is_some() {
        return verbstream_tests::run(flavor, test(kind));
    }
    let undo = NamedTempFile::new().unwrap();
    // In a group of its own, so that the kernel ends any stopped child that it leaves.
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", "--nocapture", path.split_once("::").unwrap().1])
        .env(UNDO, undo.path())
        // What a thread has cached would count as memory in use.
        .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
        .process_group(0)
        .output()
        .unwrap();
    let script = fs::read_to_string(undo.path()).unwrap();
    if !script.is_empty() {
        lab::configure(&script);
    }
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains(" 1 passed;"), "{printed}");
}

/// Has `script` run once this test's process has ended.
pub(crate) fn undo_with(script: &str) {
    let mut file = fs::File::options().append(true).open(env::var_os(UNDO).unwrap()).unwrap();
    writeln!(file, "{script}").unwrap();
}

/// Changes the lab while the runtime goes on.
pub(crate) async fn configure(script: &str) {
    let script = script.to_owned();
    // Not on the runtime's pool, whose shutdown would wait for a command that hangs.
    let (done, finished) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        lab::configure(&script);
        let _ = done.send(());
    });
    finished.await.expect("the script failed");
}
