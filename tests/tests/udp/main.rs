//! `udp://` on the kernel path.

#[tokio::test]
async fn a_batch_arrives() {
    let mut rx = verbstream::RecvQueue::bind("udp://127.0.0.1:0").await.unwrap();
    let tx = verbstream::SendQueue::connect(rx.local_addr().unwrap()).await.unwrap();
    let sent: Vec<_> = (0..200).map(|n| vec![n as u8; 1472]).collect();
    tx.send_batch(&sent).await.unwrap();
    assert!(rx.next_batch_exact(200).await.unwrap().unwrap().iter().eq(sent));
}
