//! Every row that can be measured, and the choice among them.

mod rdma;
mod row;
mod shm;
mod tcp;
mod udp;

use anyhow::{Result, ensure};

pub(crate) use row::{
    Bound, Case, Metric, Program, Row, RowKind, SUBJECT, Target, Timed, Transport,
};

pub(crate) fn rows() -> Vec<Row> {
    shm::rows().into_iter().chain(tcp::rows()).chain(udp::rows()).chain(rdma::rows()).collect()
}

/// The rows with these names, or of these transports.
pub(crate) fn select(names: &[String], with_lab: bool) -> Result<Vec<Row>> {
    let matches = |row: &Row, name: &str| match name {
        "shm" => row.transport == Transport::Shm,
        "rdma" => row.transport == Transport::Rdma,
        "tcp" => row.transport == Transport::Tcp,
        "udp" => row.transport == Transport::Udp,
        _ => row.name == name,
    };
    let mut rows = rows();
    for name in names {
        let known: Vec<_> = rows.iter().map(|row| row.name).collect();
        let exists = rows.iter().any(|row| matches(row, name));
        ensure!(
            exists,
            "there is no row {name}; choose from shm, tcp, udp, rdma, {}",
            known.join(", ")
        );
    }
    rows.retain(|row| match names {
        [] => with_lab || row.transport == Transport::Shm,
        _ => names.iter().any(|name| matches(row, name)),
    });
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed_rows() -> impl Iterator<Item = Timed> {
        rows().into_iter().filter_map(|row| match row.kind {
            RowKind::Timed(timed) => Some(timed),
            RowKind::Costs { .. } => None,
        })
    }

    #[test]
    fn every_target_has_both_its_sides() {
        for Timed { cases, targets, .. } in timed_rows() {
            for Target { against, .. } in targets {
                assert!(cases.iter().any(|case| case.name == SUBJECT));
                assert!(cases.iter().any(|case| case.name.starts_with(against)), "{against}");
            }
        }
    }

    #[test]
    fn an_unknown_row_is_refused_with_the_known_ones() {
        let error = select(&["shm-bach".into()], false).err().unwrap();
        assert!(error.to_string().contains("shm-batch"));
    }
}
