//! Any bytes, as the control messages of an `shm://` socket.
#![no_main]

use verbstream_proto::{CONTROL_LEN, Control, MAX_CONTEXTS, Session};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut session = Session::default();
    for message in bytes.chunks(CONTROL_LEN) {
        // The last byte is reserved, so it can say what this end does meanwhile.
        if message.last() == Some(&1) {
            session.end(verbstream_proto::Ending::Finished);
        }
        let Ok(control) = Control::decode(message) else { return };
        assert_eq!(Control::decode(&control.encode()), Ok(control));
        assert!(control.abort.is_none_or(|(context, _)| context < MAX_CONTEXTS));
        let is_first_end = control.end.is_some() && !session.peer_ended();
        if session.receive(&control).is_err() {
            return;
        }
        assert_eq!(session.transmit().end_ack, is_first_end);
        assert!(!session.has_news());
    }
});
