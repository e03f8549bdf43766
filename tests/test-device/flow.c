/* Checking flow rules, and keeping each as a value and a mask. */
#include "device.h"

static bool is_all(const void *field, size_t len, uint8_t byte) {
    for (size_t index = 0; index < len; index++)
        if (((const uint8_t *)field)[index] != byte)
            return false;
    return true;
}

#define WHOLE_OR_NONE(field) \
    REQUIRE(is_all(&(field), sizeof(field), 0) || is_all(&(field), sizeof(field), 0xff), \
            "a mask covers part of a field")

/* With memcpy, which keeps the padding that the kernel would see. */
#define COPY(member, layer) \
    do { \
        REQUIRE(spec->hdr.size == sizeof spec->member, "a specification has the wrong size"); \
        memcpy(&flow->value.layer, &spec->member.val, sizeof flow->value.layer); \
        memcpy(&flow->mask.layer, &spec->member.mask, sizeof flow->mask.layer); \
    } while (0)

/* Returns the layer, which the header puts in the type's second digit. */
static int read_spec(struct flow *flow, const struct ibv_flow_spec *spec) {
    switch (spec->hdr.type) {
    case IBV_FLOW_SPEC_ETH:
        COPY(eth, ethernet);
        break;
    case IBV_FLOW_SPEC_IPV4:
        COPY(ipv4, ipv4);
        flow->value.is_ipv4 = flow->mask.is_ipv4 = true;
        break;
    case IBV_FLOW_SPEC_IPV6:
        COPY(ipv6, ipv6);
        flow->value.is_ipv6 = flow->mask.is_ipv6 = true;
        break;
    case IBV_FLOW_SPEC_UDP:
        COPY(tcp_udp, udp);
        flow->value.is_udp = flow->mask.is_udp = true;
        break;
    default:
        breach("the test device has no specification of type %#x", spec->hdr.type);
    }
    return spec->hdr.type >> 4;
}

static void check_masks(const struct headers *mask) {
    REQUIRE(is_all(mask->ethernet.dst_mac, 6, 0xff), "a rule needs the destination's MAC address");
    WHOLE_OR_NONE(mask->ethernet.src_mac);
    WHOLE_OR_NONE(mask->ethernet.ether_type);
    WHOLE_OR_NONE(mask->ipv4.src_ip);
    WHOLE_OR_NONE(mask->ipv4.dst_ip);
    WHOLE_OR_NONE(mask->ipv6.src_ip);
    WHOLE_OR_NONE(mask->ipv6.dst_ip);
    WHOLE_OR_NONE(mask->udp.src_port);
    WHOLE_OR_NONE(mask->udp.dst_port);
    size_t rest = offsetof(struct ibv_flow_ipv6_filter, flow_label);
    REQUIRE(is_all((const char *)&mask->ipv6 + rest, sizeof mask->ipv6 - rest, 0),
            "a mask covers IPv6 fields or padding that cannot be matched");
}

struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr) {
    LOCKED;
    struct queue_pair *queue_pair = LIVE(queue_pair, qp);
    REQUIRE(settings.flow_steering, "the device said that it has no flow steering");
    REQUIRE(qp->state != IBV_QPS_RESET, "a rule was added in the reset state");
    REQUIRE(attr->port == queue_pair->port, "a rule is for another port than its queue pair");
    REQUIRE(attr->type == IBV_FLOW_ATTR_NORMAL && !attr->comp_mask && !attr->flags,
            "only normal rules are supported");
    struct flow *flow = CREATE(flow, "ibv_create_flow", 0);
    if (!flow)
        return NULL;
    depend(&flow->object, &queue_pair->object);
    flow->verbs.context = qp->context;
    flow->queue_pair = queue_pair;
    const char *next = (const char *)(attr + 1);
    for (int index = 0, below = 0; index < attr->num_of_specs; index++) {
        const struct ibv_flow_spec *spec = (const void *)next;
        int layer = read_spec(flow, spec);
        REQUIRE(layer > below, "specifications are out of order");
        below = layer;
        next += spec->hdr.size;
    }
    REQUIRE(next - (const char *)attr == attr->size, "a rule's size is not that of its parts");
    check_masks(&flow->mask);
    return &flow->verbs;
}

int destroy_flow(struct ibv_flow *flow) {
    LOCKED;
    destroy(&LIVE(flow, flow)->object);
    return 0;
}
