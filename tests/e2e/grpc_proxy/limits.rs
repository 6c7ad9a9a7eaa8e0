//! What the proxy refuses before it asks for any verdict.

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use lastcall_tests::grpc::{BEHAVE, Ca, Caller, DELETE, PROXY_NAME, SERVICE, framed};
use lastcall_tests::until;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::{Code, Status};

use super::{Scene, named, payload};

/// A body that sends these bytes and then stays open until `end` is cancelled.
pub fn unfinished(bytes: Vec<u8>, end: &CancellationToken) -> Body {
    let first = stream::iter([Ok::<_, Status>(Frame::data(Bytes::from(bytes)))]);
    Body::new(StreamBody::new(
        first.chain(stream::pending().take_until(end.clone().cancelled_owned())),
    ))
}

#[tokio::test]
async fn callers_need_a_certificate_from_the_ca() {
    let scene = Scene::start().await;
    let (address, tls) =
        (scene.cluster.service_address("grpc").await, scene.front_ca.trusted(PROXY_NAME));
    let anonymous = Caller::new(address, tls.clone());
    for path in [DELETE, "/a.B/C"] {
        let answer = anonymous.send(path, &[], framed(b"")).await;
        scene.assert_refused(answer, Code::Unauthenticated, "send a client certificate");
    }

    // The handshake fails after the client has finished its part, so its error varies.
    let foreign = Caller::new(address, tls.identity(Ca::new().issue("autoscaler").identity()));
    let answer = foreign.send(DELETE, &[], framed(b"")).await;
    scene.assert_refused(answer, Code::Unavailable, "Transport");
}

#[tokio::test]
async fn bad_messages_never_reach_the_provider() {
    let scene = Scene::start().await;
    let valid = payload(vec![named("no-such-node", "")]);
    let (whole, invalid) = (framed(&valid), Code::InvalidArgument);
    let oversized = b"\0\0\x40\0\x01".to_vec();
    let refresh = format!("{SERVICE}/Refresh");
    let cases = [
        (DELETE, vec![], invalid, "no message"),
        (DELETE, whole[..3].to_vec(), invalid, "truncated"),
        (DELETE, whole[..whole.len() - 1].to_vec(), invalid, "truncated"),
        (&refresh, whole[..whole.len() - 1].to_vec(), invalid, "truncated"),
        (DELETE, framed(&valid[..valid.len() - 1]), invalid, "not a deletion"),
        (DELETE, whole.repeat(2), invalid, "more than one message"),
        (DELETE, [&[1], &whole[1..]].concat(), invalid, "must not be compressed"),
        (DELETE, framed(b"\x0a\0"), invalid, "neither a name nor a provider ID"),
        (DELETE, framed(&b"\x0a\0".repeat(5001)), Code::ResourceExhausted, "at most 5000"),
        (DELETE, oversized.clone(), Code::ResourceExhausted, "larger than 4194304"),
        (&refresh, oversized, Code::ResourceExhausted, "larger than 4194304"),
        (&format!("{DELETE}?a"), whole.clone(), Code::Unimplemented, "not /SERVICE/METHOD"),
        (&DELETE.to_lowercase(), whole.clone(), Code::Unimplemented, "deleted only through"),
    ];
    for (path, bytes, code, reason) in cases {
        scene.assert_refused(scene.autoscaler.send(path, &[], bytes).await, code, reason);
    }

    scene.autoscaler.send(DELETE, &[], whole).await.expect("the message itself is fine");
    assert_eq!(scene.provider.take_calls().len(), 1);
}

#[tokio::test]
async fn calls_and_clearances_are_bounded() {
    let scene = Scene::start().await;
    let (autoscaler, end) = (scene.pinned(), CancellationToken::new());
    let stalled = autoscaler.open("/a.B/C", &[], unfinished(vec![0], &end)).await.unwrap();
    let stalled = Status::from_header_map(stalled.headers()).map_or(Ok(()), Err);
    scene.assert_refused(stalled, Code::DeadlineExceeded, "a message took over 5s");

    let connections: Vec<_> = (0..4).map(|_| scene.pinned()).collect();
    let mut streams = Vec::new();
    for caller in connections.iter().cycle().take(256) {
        let stream =
            caller.open("/a.B/C", &[(BEHAVE, "stream")], unfinished(framed(b""), &end)).await;
        streams.push(stream.unwrap());
    }
    assert!(streams.iter().all(|stream| stream.headers().contains_key("x-header")));
    let ping = || autoscaler.send("/a.B/C", &[], framed(b""));
    scene.assert_refused(ping().await, Code::ResourceExhausted, "256 calls are under way");
    end.cancel();
    until("the places are free again", || async { ping().await.is_ok() }).await;
    assert_eq!(scene.provider.take_calls().len(), 1);

    for _ in 0..257 {
        scene.cluster.node().provider_id("local:///crowd").create().await;
    }
    let crowd = "local:///crowd";
    let answer = autoscaler.delete(vec![named(crowd, crowd)]).await;
    scene.assert_refused(answer, Code::ResourceExhausted, "at most 256 nodes");
}
