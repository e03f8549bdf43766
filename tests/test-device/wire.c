/* Matching incoming frames against the rules. Like a card, it trusts no length in a header. */
#include <netinet/in.h>

#include "device.h"

/* Enough for any header that is read below, wherever a length field puts it. */
#define LOOK_AHEAD 4096

static uint16_t be16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

/* These two return the UDP header. Only the first fragment of a packet has one. */
static const uint8_t *read_ipv4(struct headers *headers, const uint8_t *ip) {
    headers->is_ipv4 = true;
    memcpy(&headers->ipv4.src_ip, ip + 12, 4);
    memcpy(&headers->ipv4.dst_ip, ip + 16, 4);
    bool has_header = ip[9] == IPPROTO_UDP && !(be16(ip + 6) & 0x1fff);
    return has_header ? ip + (ip[0] & 0xf) * 4 : NULL;
}

static const uint8_t *read_ipv6(struct headers *headers, const uint8_t *ip) {
    headers->is_ipv6 = true;
    memcpy(headers->ipv6.src_ip, ip + 8, 16);
    memcpy(headers->ipv6.dst_ip, ip + 24, 16);
    const uint8_t *next = ip + 40;
    switch (ip[6]) {
    case IPPROTO_UDP:
        return next;
    case IPPROTO_HOPOPTS:
    case IPPROTO_DSTOPTS:
        return next[0] == IPPROTO_UDP ? next + (next[1] + 1) * 8 : NULL;
    case IPPROTO_FRAGMENT:
        return next[0] == IPPROTO_UDP && !(be16(next + 2) & ~7) ? next + 8 : NULL;
    default:
        return NULL;
    }
}

static void read_headers(struct headers *headers, const uint8_t *whole, size_t len) {
    uint8_t frame[LOOK_AHEAD] = {0};
    memcpy(frame, whole, len < sizeof frame ? len : sizeof frame);
    memset(headers, 0, sizeof *headers);
    memcpy(headers->ethernet.dst_mac, frame, 6);
    memcpy(headers->ethernet.src_mac, frame + 6, 6);
    const uint8_t *type = frame + 12;
    for (int tags = 0; tags < 2 && (be16(type) == 0x8100 || be16(type) == 0x88a8); tags++) {
        if (!tags)
            memcpy(&headers->ethernet.vlan_tag, type + 2, 2);
        type += 4;
    }
    memcpy(&headers->ethernet.ether_type, type, 2);
    const uint8_t *udp = be16(type) == 0x0800   ? read_ipv4(headers, type + 2)
                         : be16(type) == 0x86dd ? read_ipv6(headers, type + 2)
                                                : NULL;
    if (udp && (size_t)(udp - frame) + 4 <= len) {
        headers->is_udp = true;
        memcpy(&headers->udp.src_port, udp, 2);
        memcpy(&headers->udp.dst_port, udp + 2, 2);
    }
}

static bool matches(const struct flow *flow, const struct headers *headers) {
    const uint8_t *value = (const void *)&flow->value, *mask = (const void *)&flow->mask;
    for (size_t index = 0; index < sizeof *headers; index++)
        if ((((const uint8_t *)headers)[index] ^ value[index]) & mask[index])
            return false;
    return live_context(flow->verbs.context)->wired && flow->queue_pair->port == WIRED_PORT;
}

/* Each rule that matches gets a copy, so rules that overlap show as duplicates. */
enum arrival test_device_inject(const uint8_t *frame, size_t len, bool vouch_for_checksums) {
    LOCKED;
    struct headers headers;
    read_headers(&headers, frame, len);
    unsigned flags = vouch_for_checksums && headers.is_ipv4 ? IBV_WC_IP_CSUM_OK : 0;
    enum arrival worst = ARRIVAL_UNMATCHED;
    EACH(flow, flow) {
        if (!matches(flow, &headers))
            continue;
        enum arrival arrival = receive_frame(flow->queue_pair, frame, len, flags);
        worst = arrival > worst ? arrival : worst;
    }
    return worst;
}
