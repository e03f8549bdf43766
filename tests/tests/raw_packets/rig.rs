//! Builds the test device, and runs a test in a process that loads it in place of libibverbs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use verbstream_tests::Flavor;

use crate::card::Card;

/// The interface that the test device says it carries.
pub(crate) const INTERFACE: &str = "card0";
/// The other end of its cable.
pub(crate) const WIRE: &str = "wire0";
/// Set in the inner process, to the runtime that it is to use.
const FLAVOR: &str = "TEST_DEVICE_RUNTIME";

/// The card comes up last, so that it has a carrier at once. An IPv6 address gets its route later.
const NETWORK: &str = r#"
    ip link add name card0 address 02:00:00:00:00:01 type veth peer name wire0
    for name in lo wire0 card0; do ip link set dev $name up; done
    ip address add 192.0.2.1/24 broadcast + dev card0
    for ip in fd00::1 fe80::1; do
        ip address add $ip/64 dev card0 nodad
        timeout 20 sh -c "until ip -6 route show table local | grep -q 'local $ip '; do :; done"
    done
    exec "$@"
"#;

pub(crate) fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("test-device")
}

pub(crate) fn compiler() -> Command {
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-O1", "-g", "-Wall", "-Wextra"]);
    compiler
}

/// Runs `command`, and gives what it printed.
pub(crate) fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{:?}: {}\n{printed}", command.get_program(), output.status);
    printed
}

/// The folder of the library, which stands for the card's in sysfs too.
pub(crate) fn built() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("test-device");
        let interface = folder.join("device/net").join(INTERFACE);
        fs::create_dir_all(&interface).unwrap();
        fs::write(interface.join("dev_port"), "1\n").unwrap();
        let files = fs::read_dir(sources()).unwrap().map(|entry| entry.unwrap().path());
        succeed(
            compiler()
                .args(["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libibverbs.so.1", "-o"])
                .arg(folder.join("libibverbs.so.1"))
                .args(files.filter(|file| file.extension().is_some_and(|end| end == "c"))),
        );
        folder
    })
}

/// Runs the test at `path` on each runtime, with a device and a network of its own. A breach aborts
/// that process, and so does anything that is left on the device when it exits.
pub(crate) fn run<F: Future<Output = ()> + Send + 'static>(path: &str, test: fn(Card) -> F) {
    match env::var(FLAVOR).as_deref() {
        Ok("current") => return verbstream_tests::run(Flavor::CurrentThread, test(Card::load())),
        Ok(_) => return verbstream_tests::run(Flavor::MultiThread, test(Card::load())),
        Err(_) => {}
    }
    let (_, name) = path.split_once("::").unwrap();
    for flavor in ["current", "multi"] {
        let printed = succeed(
            Command::new("unshare")
                .args(["--map-root-user", "--net", "sh", "-ec", NETWORK, "sh"])
                .arg(env::current_exe().unwrap())
                .args(["--ignored", "--exact", "--nocapture", name])
                .env("LD_LIBRARY_PATH", built())
                .env("TEST_DEVICE_SYSFS", built())
                .env(FLAVOR, flavor),
        );
        assert!(printed.contains(" 1 passed;"), "{printed}");
    }
}
