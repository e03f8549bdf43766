/* Raw-packet queue pairs: their states, and their receives. */
#include "device.h"

/* What a card locks for each receive. */
#define RECEIVE_BYTES 16
/* A card owns the bytes of a posted receive. This shows up in a reader who still looks at them. */
#define POISON 0xa5

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    LOCKED;
    static uint32_t last_number;
    struct ibv_qp_cap *cap = &attr->cap;
    REQUIRE(attr->qp_type == IBV_QPT_RAW_PACKET && !attr->srq, "only raw packets are supported");
    REQUIRE(attr->send_cq && attr->recv_cq, "a queue pair needs both completion queues");
    REQUIRE(attr->send_cq->context == pd->context && attr->recv_cq->context == pd->context,
            "a completion queue is of another context");
    REQUIRE(cap->max_recv_wr >= 1 && cap->max_recv_wr <= settings.max_qp_wr &&
                cap->max_send_wr <= settings.max_qp_wr && cap->max_recv_sge == 1,
            "a queue pair's capacity is out of range");
    size_t locked = (size_t)round_up_to_power_of_two(cap->max_recv_wr) * RECEIVE_BYTES;
    struct queue_pair *queue_pair = CREATE(queue_pair, "ibv_create_qp", locked);
    if (!queue_pair)
        return NULL;
    depend(&queue_pair->object, &LIVE(domain, pd)->object);
    depend(&queue_pair->object, &LIVE(completion_queue, attr->send_cq)->object);
    depend(&queue_pair->object, &LIVE(completion_queue, attr->recv_cq)->object);
    queue_pair->depth = cap->max_recv_wr;
    queue_pair->ring = calloc(queue_pair->depth, sizeof *queue_pair->ring);
    queue_pair->verbs = (struct ibv_qp){
        .context = pd->context,
        .qp_context = attr->qp_context,
        .pd = pd,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .qp_num = ++last_number,
        .state = IBV_QPS_RESET,
        .qp_type = attr->qp_type,
    };
    return &queue_pair->verbs;
}

static struct receive *take_receive(struct queue_pair *queue_pair) {
    if (queue_pair->completed == queue_pair->posted)
        return NULL;
    struct receive *receive = &queue_pair->ring[queue_pair->completed++ % queue_pair->depth];
    receive->region->receives--;
    return receive;
}

/* A failure defines only these fields, so the rest are misleading. */
static void fail_receive(struct queue_pair *queue_pair, uint64_t id, enum ibv_wc_status status) {
    struct ibv_wc wc;
    memset(&wc, POISON, sizeof wc);
    wc.wr_id = id;
    wc.status = status;
    wc.qp_num = queue_pair->verbs.qp_num;
    add_completion(queue_pair, wc);
}

static void enter_error_state(struct queue_pair *queue_pair) {
    queue_pair->verbs.state = IBV_QPS_ERR;
    for (struct receive *receive; (receive = take_receive(queue_pair));)
        fail_receive(queue_pair, receive->id, IBV_WC_WR_FLUSH_ERR);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    LOCKED;
    struct queue_pair *queue_pair = LIVE(queue_pair, qp);
    enum ibv_qp_state from = qp->state, to = attr->qp_state;
    REQUIRE(to == IBV_QPS_ERR || (from == IBV_QPS_RESET && to == IBV_QPS_INIT) ||
                (from == IBV_QPS_INIT && to == IBV_QPS_RTR) ||
                (from == IBV_QPS_RTR && to == IBV_QPS_RTS),
            "a queue pair cannot go from state %d to %d", from, to);
    REQUIRE(mask == (to == IBV_QPS_INIT ? IBV_QP_STATE | IBV_QP_PORT : IBV_QP_STATE),
            "state %d does not take the attributes %#x", to, mask);
    int error = refusal("ibv_modify_qp");
    if (error)
        return error;
    if (to == IBV_QPS_INIT) {
        queue_pair->port = attr->port_num;
        REQUIRE(attr->port_num >= 1 && attr->port_num <= WIRED_PORT, "there is no such port");
    }
    qp->state = to;
    if (to == IBV_QPS_ERR)
        enter_error_state(queue_pair);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct queue_pair *queue_pair = LIVE(queue_pair, qp);
    purge_completions(queue_pair);
    destroy(&queue_pair->object);
    while (take_receive(queue_pair))
        ;
    free(queue_pair->ring);
    return 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    LOCKED;
    struct queue_pair *queue_pair = LIVE(queue_pair, qp);
    REQUIRE(qp->state != IBV_QPS_RESET, "a receive was posted in the reset state");
    for (; request; request = request->next) {
        int error = refusal("ibv_post_recv");
        if (error) {
            *bad = request;
            return error;
        }
        REQUIRE(queue_pair->posted - queue_pair->polled < queue_pair->depth,
                "more receives were posted than the queue holds");
        REQUIRE(request->num_sge == 1 && request->sg_list->length, "a receive needs one element");
        struct receive receive = {request->wr_id, *request->sg_list, NULL};
        receive.region = region_for(qp->pd, &receive.bytes);
        receive.region->receives++;
        memset((void *)receive.bytes.addr, POISON, receive.bytes.length);
        queue_pair->ring[queue_pair->posted++ % queue_pair->depth] = receive;
    }
    if (qp->state == IBV_QPS_ERR)
        enter_error_state(queue_pair);
    return refusal("doorbell");
}

enum arrival receive_frame(struct queue_pair *queue_pair, const uint8_t *frame, size_t len,
                           unsigned flags) {
    enum ibv_qp_state state = queue_pair->verbs.state;
    bool is_ready = state == IBV_QPS_RTR || state == IBV_QPS_RTS;
    if (!is_ready || device_is_dead || LIVE(completion_queue, queue_pair->verbs.recv_cq)->overrun)
        return ARRIVAL_LOST;
    struct receive *receive = take_receive(queue_pair);
    if (!receive)
        return ARRIVAL_LOST;
    if (len > receive->bytes.length) {
        fail_receive(queue_pair, receive->id, IBV_WC_LOC_LEN_ERR);
        enter_error_state(queue_pair);
        return ARRIVAL_LOST;
    }
    uint8_t *bytes = (void *)receive->bytes.addr;
    for (size_t index = 0; index < receive->bytes.length; index++)
        REQUIRE(bytes[index] == POISON, "the bytes of a posted receive were written");
    memcpy(bytes, frame, len);
    add_completion(queue_pair, (struct ibv_wc){
        .wr_id = receive->id,
        .opcode = IBV_WC_RECV,
        .byte_len = len,
        .qp_num = queue_pair->verbs.qp_num,
        .wc_flags = flags,
    });
    return ARRIVAL_RECEIVED;
}
