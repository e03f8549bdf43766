/* Listing, opening and asking the cards. */
#include <net/if.h>
#include <stdio.h>
#include <unistd.h>

#include "device.h"

#define CARDS 2
/* The other entries are holes. */
#define WIRED_GID_INDEX 3
/* An interface called vlan0, if there is one, counts as a VLAN on the wired port. */
#define VLAN_GID_INDEX 7

static struct ibv_device cards[CARDS] = {{.name = "test_0"}, {.name = "test_1"}};

struct list {
    struct object object;
    struct ibv_device *verbs[CARDS + 1];
};

/* The folder stands for the wired card's in sysfs. */
__attribute__((constructor)) static void find_sysfs(void) {
    const char *folder = getenv("TEST_DEVICE_SYSFS");
    snprintf(cards[1].ibdev_path, sizeof cards[1].ibdev_path, "%s", folder ? folder : "");
}

int ibv_fork_init(void) { return 0; }

struct ibv_device **ibv_get_device_list(int *count) {
    LOCKED;
    struct list *list = CREATE(list, "ibv_get_device_list", 0);
    if (!list)
        return NULL;
    for (int index = 0; index < CARDS; index++)
        list->verbs[index] = &cards[index];
    if (count)
        *count = CARDS;
    return list->verbs;
}

void ibv_free_device_list(struct ibv_device **devices) {
    LOCKED;
    destroy(&LIVE(list, devices)->object);
}

struct ibv_context *ibv_open_device(struct ibv_device *card) {
    LOCKED;
    struct context *context = CREATE(context, "ibv_open_device", 0);
    if (!context)
        return NULL;
    open_events(&context->events);
    context->wired = card == &cards[1];
    context->extended = (struct verbs_context){
        .sz = sizeof context->extended,
        .ibv_create_flow = create_flow,
        .ibv_destroy_flow = destroy_flow,
        .context = {
            .device = card,
            .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_recv = post_recv},
            .cmd_fd = -1,
            .async_fd = context->events.fd,
            .num_comp_vectors = 4,
            .abi_compat = __VERBS_ABI_IS_EXTENDED,
        },
    };
    return &context->extended.context;
}

struct context *live_context(struct ibv_context *context) {
    return (void *)live(&OUTER(context, struct context, extended.context)->object, "context");
}

int ibv_close_device(struct ibv_context *context) {
    LOCKED;
    destroy(&live_context(context)->object);
    return close(context->async_fd);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    LOCKED;
    live_context(context);
    *attr = (struct ibv_device_attr){
        .max_qp_wr = settings.max_qp_wr,
        .max_cqe = settings.max_cqe,
        .max_sge = 1,
        .device_cap_flags = IBV_DEVICE_RAW_IP_CSUM |
                            (settings.flow_steering ? IBV_DEVICE_MANAGED_FLOW_STEERING : 0),
        .phys_port_cnt = WIRED_PORT,
    };
    return refusal("ibv_query_device");
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    LOCKED;
    REQUIRE(port >= 1 && port <= WIRED_PORT, "there is no port %u", port);
    REQUIRE(!flags && size >= sizeof *entry, "a GID was asked for with bad arguments");
    bool wired = live_context(context)->wired && port == WIRED_PORT;
    unsigned interface = index == WIRED_GID_INDEX  ? if_nametoindex(INTERFACE)
                         : index == VLAN_GID_INDEX ? if_nametoindex("vlan0")
                                                   : 0;
    if (!settings.roce || !wired || !interface)
        return ENODATA;
    *entry = (struct ibv_gid_entry){
        .gid_index = index,
        .port_num = port,
        .gid_type = IBV_GID_TYPE_ROCE_V2,
        .ndev_ifindex = interface,
    };
    return 0;
}
