//! The bytes of a descriptor, as `docs/internals/wire-formats.md` gives them.

use verbstream::ErrorKind;
use verbstream::remote::{Access, Descriptor};
use verbstream_tests::assert_error;

const BYTES: [u8; 24] =
    [1, 5, 0, 0, 0x11, 0x22, 0x33, 0x44, 0, 0x10, 0, 0, 0, 0x7f, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0];

fn with(at: usize, field: &[u8]) -> verbstream::Result<Descriptor> {
    let mut bytes = BYTES;
    bytes[at..at + field.len()].copy_from_slice(field);
    Descriptor::from_bytes(&bytes)
}

#[test]
fn the_documented_bytes_are_read_and_written() {
    let descriptor = Descriptor::from_bytes(&BYTES).unwrap();
    assert_eq!((descriptor.len(), descriptor.access()), (512, Access::READ | Access::ATOMIC));
    assert_eq!(descriptor.to_bytes(), BYTES);
    assert_eq!(format!("{descriptor:?}"), "Descriptor { len: 512, access: READ | ATOMIC, .. }");
}

#[test]
fn unknown_rights_and_reserved_bytes_are_ignored() {
    assert_eq!(with(1, &[0x85, 9, 9]).unwrap().to_bytes(), BYTES);
}

#[test]
fn bytes_that_are_no_descriptor_are_refused() {
    for error in [
        Descriptor::from_bytes(&[]),
        Descriptor::from_bytes(&BYTES[..23]),
        Descriptor::from_bytes(&[&BYTES[..], &[0]].concat()),
        with(1, &[0]),
        with(16, &[0; 8]),
        with(16, &[0xff; 8]),
    ] {
        assert_error(&error.unwrap_err(), ErrorKind::InvalidInput, &["to_bytes"]);
    }
    assert_error(&with(0, &[2]).unwrap_err(), ErrorKind::Incompatible, &["version 2", "upgrade"]);
}
