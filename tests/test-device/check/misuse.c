/* Uses the test device properly, except for the one misuse that its argument names. */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <string.h>

#include "../controls.h"

#define MISUSE(name) (!strcmp(argv[1], name))

static uint8_t memory[4096];
/* To the MAC address 0, which the rule below matches. */
static const uint8_t frame[60];

static void enter(struct ibv_qp *qp, enum ibv_qp_state state, int mask) {
    ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state, .port_num = 2}, mask);
}

static void post(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset) {
    struct ibv_sge bytes = {(uintptr_t)memory + offset, 64, mr->lkey};
    struct ibv_recv_wr *bad;
    ibv_post_recv(qp, &(struct ibv_recv_wr){.sg_list = &bytes, .num_sge = 1}, &bad);
}

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(devices[1]);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = (ibv_reg_mr)(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *cq = ibv_create_cq(context, MISUSE("shallow-cq") ? 1 : 2, NULL, channel, 0);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_recv_wr = MISUSE("deep-queue") ? 32769 : 2, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RAW_PACKET,
    });

    if (MISUSE("post-in-reset"))
        post(qp, mr, 0);
    if (!MISUSE("skip-init"))
        enter(qp, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PORT);
    enter(qp, IBV_QPS_RTR, IBV_QP_STATE | (MISUSE("port-in-rtr") ? IBV_QP_PORT : 0));
    post(qp, mr, 0);
    post(qp, mr, MISUSE("outside-region") ? sizeof memory - 63 : 64);
    if (MISUSE("write-posted"))
        memory[0] = 0;
    if (MISUSE("region-first"))
        ibv_dereg_mr(mr);

    struct {
        struct ibv_flow_attr attr;
        struct ibv_flow_spec_eth ethernet;
    } rule = {
        {.size = sizeof rule, .num_of_specs = 1, .port = 2},
        {.type = IBV_FLOW_SPEC_ETH, .size = sizeof rule.ethernet},
    };
    memset(rule.ethernet.mask.dst_mac, MISUSE("no-mac") ? 0 : 0xff, 6);
    rule.ethernet.mask.ether_type = MISUSE("partial-mask");
    struct ibv_flow *flow = ibv_create_flow(qp, &rule.attr);

    ibv_req_notify_cq(cq, 0);
    for (int count = 0; count < 3; count++) {
        if (test_device_inject(frame, 60, false) != (count < 2 ? ARRIVAL_RECEIVED : ARRIVAL_LOST))
            return 1;
        /* The first frame's event is unread, so this must bring no second one. */
        ibv_req_notify_cq(cq, 0);
    }
    if (MISUSE("post-before-poll"))
        post(qp, mr, 128);
    void *cq_context;
    ibv_get_cq_event(channel, &cq, &cq_context);
    ibv_ack_cq_events(cq, MISUSE("no-ack") ? 0 : MISUSE("double-ack") ? 2 : 1);
    if (!MISUSE("blocking-read"))
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    if (!ibv_get_cq_event(channel, &cq, &cq_context))
        return 1;

    if (!MISUSE("flow-last"))
        ibv_destroy_flow(flow);
    if (!MISUSE("queue-pair-last"))
        ibv_destroy_qp(qp);
    if (MISUSE("use-after-destroy"))
        post(qp, mr, 0);
    ibv_destroy_cq(cq);
    ibv_destroy_comp_channel(channel);
    ibv_dereg_mr(mr);
    ibv_dealloc_pd(pd);
    return MISUSE("leak") ? 0 : ibv_close_device(context);
}
