//! Checks the checked-in bindings against the installed C headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::bindings::*;
use super::by_hand::{self, path_rec as ibv_sa_path_rec};

/// Pairs C expressions with the values that Rust gives them.
macro_rules! layouts {
    ($($kind:ident $name:ident { $($field:ident),* })*) => {{
        let mut facts = Vec::new();
        $(
            let c_type = concat!(stringify!($kind), " ", stringify!($name));
            facts.push((format!("sizeof({c_type})"), size_of::<$name>()));
            facts.push((format!("_Alignof({c_type})"), align_of::<$name>()));
            $(facts.push((
                format!("offsetof({c_type}, {})", stringify!($field).trim_end_matches('_')),
                offset_of!($name, $field),
            ));)*
        )*
        facts
    }};
}

#[test]
#[ignore = "needs a C compiler and the rdma-core headers"]
fn layout_matches_the_c_headers() {
    let mut facts = layouts! {
        struct ibv_device { transport_type, name, ibdev_path }
        struct ibv_device_attr { max_qp_wr, device_cap_flags, max_cqe, max_srq, phys_port_cnt }
        struct ibv_port_attr { state, active_mtu, max_msg_sz, lid, link_layer, flags }
        struct ibv_context { device, ops, async_fd, num_comp_vectors, mutex, abi_compat }
        struct ibv_context_ops {
            alloc_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv
        }
        struct ibv_async_event { element, event_type }
        struct ibv_pd { context }
        struct ibv_mr { addr, length, lkey, rkey }
        struct ibv_mw { rkey, type_ }
        struct ibv_mw_bind { send_flags, bind_info }
        struct ibv_comp_channel { fd }
        struct ibv_cq { context, cq_context, cqe, cond, async_events_completed }
        struct ibv_wc { wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags }
        struct ibv_qp { context, qp_context, qp_num, cond, events_completed }
        struct ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        struct ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
        struct ibv_qp_attr { qp_state, cap, ah_attr, min_rnr_timer, rate_limit }
        struct ibv_sge { addr, length, lkey }
        struct ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, wr, qp_type }
        struct ibv_recv_wr { wr_id, next, sg_list, num_sge }
        struct ibv_srq { srq_context, events_completed }
        struct ibv_srq_init_attr { attr }
        struct ibv_ah { handle }
        struct ibv_ah_attr { grh, dlid, is_global, port_num }
        struct ibv_grh { sgid, dgid }
        union ibv_gid {}
        struct ibv_gid_entry { gid_index, gid_type, ndev_ifindex }
        struct ibv_flow { context }
        struct ibv_flow_attr { type_, size, num_of_specs, port, flags }
        struct ibv_flow_spec_eth { size, val, mask }
        struct ibv_flow_spec_ipv4 { val, mask }
        struct ibv_flow_spec_ipv6 { val, mask }
        struct ibv_flow_spec_tcp_udp { val, mask }
        struct ibv_sa_path_rec {
            sgid, dlid, slid, flow_label, hop_limit, traffic_class, reversible, pkey, sl, mtu, rate,
            packet_life_time, preference
        }
        struct rdma_event_channel { fd }
        struct rdma_addr { addr }
        struct rdma_cm_id { verbs, channel, context, qp, route, port_num, pd, qp_type }
        struct rdma_conn_param { private_data_len, retry_count, rnr_retry_count, qp_num }
        struct rdma_ud_param { ah_attr, qp_num, qkey }
        struct rdma_cm_event { id, listen_id, event, status, param }
        struct rdma_cm_join_mc_attr_ex { join_flags, addr }
    };
    // Members of anonymous unions have no common name in the two languages.
    let anonymous = [
        ("ibv_wc, imm_data", offset_of!(ibv_wc, __bindgen_anon_1)),
        ("ibv_send_wr, imm_data", offset_of!(ibv_send_wr, __bindgen_anon_1)),
        ("rdma_addr, src_addr", offset_of!(rdma_addr, __bindgen_anon_1)),
        ("rdma_addr, dst_addr", offset_of!(rdma_addr, __bindgen_anon_2)),
    ];
    facts.extend(anonymous.map(|(member, at)| (format!("offsetof(struct {member})"), at)));
    // verbs_context grows at its front, so only the distance from its end is fixed.
    let extended = [
        ("ibv_create_flow", offset_of!(verbs_context, ibv_create_flow)),
        ("ibv_destroy_flow", offset_of!(verbs_context, ibv_destroy_flow)),
        ("sz", offset_of!(verbs_context, sz)),
    ];
    facts.extend(extended.map(|(member, at)| {
        let context = "offsetof(struct verbs_context, context)";
        let distance = format!("{context} - offsetof(struct verbs_context, {member})");
        (distance, offset_of!(verbs_context, context) - at)
    }));
    facts.extend([
        ("IBV_QPF_GRH_REQUIRED".to_owned(), by_hand::IBV_QPF_GRH_REQUIRED.into()),
        ("RDMA_OPTION_IB_PATH".to_owned(), by_hand::RDMA_OPTION_IB_PATH as usize),
        ("sizeof(struct ibv_path_data)".to_owned(), crate::cm::PATH_DATA_LEN),
        (
            "(IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL)".to_owned(),
            by_hand::PRIMARY_PATH_FLAGS as usize,
        ),
    ]);

    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    for (fact, value) in facts {
        writeln!(source, "_Static_assert({fact} == {value}, \"{fact} is {value} in Rust\");")
            .unwrap();
    }
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()))
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("cc should be installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "see the compiler's output");
}
