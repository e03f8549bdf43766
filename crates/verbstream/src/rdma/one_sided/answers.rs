//! The answers that are still on their way when the peer disconnects.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use verbstream_cq::Pump;

use super::{OneSided, Purpose};
use crate::rdma::engine::{Engine, SharedEngine};
use crate::recv::AnySource;

/// A peer that was killed never answers, so this is how late its operations fail. A guess.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

/// Drains until the posted operations have their outcome. A disconnect travels apart from the
/// queue pair's packets, so it can overtake the refusal that caused it.
pub(in crate::rdma) async fn await_answers(engine: &SharedEngine, pump: &mut Pump<AnySource>) {
    if !awaits_answer(&engine.lock()) {
        return;
    }
    let answered = poll_fn(|cx| match pump.poll_drain(cx) {
        Poll::Pending if awaits_answer(&engine.lock()) => Poll::Pending,
        _ => Poll::Ready(()),
    });
    let _ = tokio::time::timeout(ANSWER_LIMIT, answered).await;
    // A queue pair with shared receives may have had nothing to flush.
    let mut engine = engine.lock();
    if let Some(refusal) = state(&engine).and_then(|state| state.infer_refusal(false)) {
        engine.fail(refusal);
    }
}

fn state(engine: &Engine) -> Option<&OneSided> {
    engine.hardware.as_ref()?.one_sided.as_deref()
}

fn awaits_answer(engine: &Engine) -> bool {
    let mut in_flight = state(engine).into_iter().flat_map(|state| &state.in_flight);
    engine.fault.is_none() && in_flight.any(|(_, purpose)| matches!(purpose, Purpose::Piece { .. }))
}
