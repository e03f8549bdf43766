//! Handles may be moved to and shared between threads.

use verbstream_verbs::*;

#[test]
fn handles_are_send_and_sync() {
    fn check<T: Send + Sync + 'static>() {}
    check::<(Device, DeviceEvents, ProtectionDomain, Memory, MemoryRegion, Buffer)>();
    check::<(CompletionChannel, CompletionQueue, WorkCompletion, Error)>();
    check::<(CmChannel, CmId, CmEvent, QueuePair, raw::QueuePair, raw::PostError)>();
    check::<(MemoryWindow, RemoteAccess, RemoteAddress)>();
    check::<(EthernetPort, FlowRule, raw::PacketPair, raw::Flow)>();
}
