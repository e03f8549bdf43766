//! Any bytes, as a request for remote memory, its answer, or an offer of shared memory.
#![no_main]

use verbstream_proto::{MAX_RANGES, Notice, RemoteHead};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    const MOST: usize = 1 << 18;
    if let Some(Ok(head)) =
        bytes.get(..RemoteHead::whole_len(bytes)).map(|whole| RemoteHead::decode(whole, MOST))
    {
        assert!(head.ranges.len() <= MAX_RANGES && head.ranges.iter().all(|&(_, len)| len > 0));
        assert!(head.ranges.iter().map(|&(_, len)| len as usize).sum::<usize>() <= MOST);
        let mut again = Vec::new();
        head.encode(&mut again);
        assert_eq!(again.len(), RemoteHead::whole_len(bytes));
        assert_eq!(RemoteHead::decode(&again, MOST), Ok(head));
    }
    if let Some(notice) = Notice::decode(bytes) {
        assert_eq!(Notice::decode(&notice.encode()), Some(notice));
    }
});
