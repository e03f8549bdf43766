//! The same faults with a peer that offers no beacon, which on iWARP must be probed in other ways.

use crate::ends::Kind;
use crate::{network, peers, shim};

macro_rules! without_features {
    ($($module:ident::$test:ident),+ $(,)?) => {
        faults!(iwarp; $($test: MultiThread [connection, queue]),+);
        $(async fn $test(kind: Kind) {
            shim::hide_features();
            $module::$test(kind).await;
        })+
    };
}

without_features!(
    network::a_bad_link_loses_doubles_and_reorders_nothing,
    network::a_slow_link_is_no_fault_and_damages_nothing,
    network::flushes_cross_a_peer_that_is_busy_sending,
    network::a_cut_link_fails_a_flush_and_a_shutdown,
    network::a_cut_link_fails_busy_and_idle_ends_in_the_set_time,
    peers::a_peer_stopped_in_a_message_is_only_slow,
    peers::a_stopped_peer_answers_a_flush,
);
