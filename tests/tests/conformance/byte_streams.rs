//! `Connection::into_io`.

use std::io::{self, IoSlice};
use std::sync::Arc;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use verbstream::{ByteStream, Connection};
use verbstream_tests::*;

conformance!(
    bytes_cross_both_ways_at_once_in_any_sizes,
    a_half_closed_stream_still_reads,
    lines_span_messages_and_empty_messages_are_not_the_end,
    a_vectored_write_is_one_message,
    a_write_that_is_given_up_sends_nothing,
    writing_to_a_dropped_stream_is_a_broken_pipe,
    a_codec_runs_over_it_unchanged,
    tls_runs_over_it_unchanged,
);

async fn connections(transport: Transport) -> (Connection, Connection) {
    let listener = transport.server(narrow()).listen(transport.free_address()).await.unwrap();
    let client = transport.client(narrow()).connect(listener.local_addr()).await.unwrap();
    (client, listener.accept().await.unwrap())
}

async fn streams(transport: Transport) -> (ByteStream, ByteStream) {
    let (client, server) = connections(transport).await;
    (client.into_io(), server.into_io())
}

async fn bytes_cross_both_ways_at_once_in_any_sizes(transport: Transport) {
    let exchange = |stream, write_len: usize, read_len: usize| async move {
        let (mut reader, mut writer) = tokio::io::split::<ByteStream>(stream);
        let write = async {
            for chunk in patterned(1, 600 * KIB).chunks(write_len) {
                writer.write_all(chunk).await.unwrap();
            }
            writer.shutdown().await.unwrap();
        };
        let read = async {
            let (mut all, mut chunk) = (Vec::new(), vec![0; read_len]);
            while let len @ 1.. = reader.read(&mut chunk).await.unwrap() {
                all.extend_from_slice(&chunk[..len]);
            }
            assert!(all == patterned(1, 600 * KIB), "the bytes differ");
        };
        tokio::join!(write, read);
    };
    let (client, server) = streams(transport).await;
    tokio::join!(exchange(client, 100, 777), exchange(server, 200_001, 50_000));
}

async fn a_half_closed_stream_still_reads(transport: Transport) {
    let (mut client, mut server) = streams(transport).await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    let mut text = String::new();
    server.read_to_string(&mut text).await.unwrap();
    server.write_all(b", answer").await.unwrap();
    drop(server);
    client.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "question, answer");
}

async fn lines_span_messages_and_empty_messages_are_not_the_end(transport: Transport) {
    let (client, server) = connections(transport).await;
    let ((_rx, tx), mut lines) = (client.into_split(), server.into_io().lines());
    tx.send_batch([""; 20].into_iter().chain(["on", "e\n", "", "tw", "o\nthree"])).await.unwrap();
    tx.shutdown().await.unwrap();
    for line in [Some("one"), Some("two"), Some("three"), None] {
        assert_eq!(lines.next_line().await.unwrap().as_deref(), line);
    }
}

async fn a_vectored_write_is_one_message(transport: Transport) {
    let (client, server) = connections(transport).await;
    let (mut stream, (mut rx, _tx)) = (client.into_io(), server.into_split());
    assert_eq!(stream.write(b"").await.unwrap(), 0);
    let slices = ["head", "", "body"].map(|part| IoSlice::new(part.as_bytes()));
    assert_eq!(stream.write_vectored(&slices).await.unwrap(), 8);
    assert_eq!(rx.recv().await.unwrap().unwrap(), "headbody");
}

async fn a_write_that_is_given_up_sends_nothing(transport: Transport) {
    let (mut client, mut server) = streams(transport).await;
    let mut written = 0;
    while let Some(len) = poll_once(tokio::task::unconstrained(client.write(&[0; 4096]))).await {
        written += len.unwrap();
    }
    let finish = async {
        client.write_all(b"!").await.unwrap();
        client.shutdown().await.unwrap();
    };
    let mut all = Vec::new();
    tokio::join!(finish, server.read_to_end(&mut all)).1.unwrap();
    assert_eq!((all.len(), all.last()), (written + 1, Some(&b'!')));
}

async fn writing_to_a_dropped_stream_is_a_broken_pipe(transport: Transport) {
    let (mut client, server) = streams(transport).await;
    drop(server);
    let error = client.write_all(&vec![0; 4 * MIB]).await.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

async fn a_codec_runs_over_it_unchanged(transport: Transport) {
    let (client, server) = streams(transport).await;
    let [mut client, server] =
        [client, server].map(|io| Framed::new(io, LengthDelimitedCodec::new()));
    let frames = [8, 300 * KIB, 100].map(|len| Bytes::from(patterned(3, len)));
    let send = async {
        client.send_all(&mut futures::stream::iter(frames.clone().map(Ok))).await.unwrap();
        SinkExt::<Bytes>::close(&mut client).await.unwrap();
    };
    let ((), received) = tokio::join!(send, server.map(Result::unwrap).collect::<Vec<_>>());
    assert!(received == frames, "the frames differ");
}

async fn tls_runs_over_it_unchanged(transport: Transport) {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (certificate, key) = (identity.cert.der().clone(), identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    #[expect(deprecated, reason = "the other provider is a long C build")]
    let provider = Arc::new(ring::default_provider());
    let trusting = ClientConfig::builder_with_provider(provider.clone());
    let trusting = trusting.with_safe_default_protocol_versions().unwrap();
    let trusting = trusting.with_root_certificates(roots).with_no_client_auth();
    let serving =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let serving = serving.unwrap().with_no_client_auth();
    let serving = serving.with_single_cert(vec![certificate], key.try_into().unwrap()).unwrap();

    let (client, server) = streams(transport).await;
    let (mut client, mut server) = tokio::try_join!(
        TlsConnector::from(Arc::new(trusting)).connect("localhost".try_into().unwrap(), client),
        TlsAcceptor::from(Arc::new(serving)).accept(server),
    )
    .unwrap();
    let (sent, mut received) = (patterned(5, 400 * KIB), Vec::new());
    let send = async {
        client.write_all(&sent).await?;
        client.shutdown().await
    };
    tokio::try_join!(send, server.read_to_end(&mut received)).unwrap();
    assert!(received == sent, "the bytes differ");
}
