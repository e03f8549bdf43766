/* A stand-in for libibverbs, with two ConnectX-like cards that have raw-packet queue pairs only.
 *
 * Where a card would fail a call, hang or corrupt memory because it was misused, this one reports
 * a breach and aborts, so that no caller can swallow the error. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "controls.h"

/* The header wraps this exported function in a macro. */
#undef ibv_reg_mr

/* Only this port of the second card has an interface, so that a caller has to search. */
#define WIRED_PORT 2
#define INTERFACE "card0"

#define OUTER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* ledger.c */

/* The start of every object. None is ever freed, so a use after its destruction is caught. */
struct object {
    const char *kind;
    bool alive;
    /* What it needs, each of which must outlive it. */
    struct object *parents[3];
    unsigned children;
    size_t locked_bytes;
    /* Events that were read and not acknowledged, and the thread that read the last. */
    unsigned unacknowledged;
    pthread_t reader;
    struct object *next;
};

extern struct object *objects;

#define EACH(type, name) \
    for (struct type *name = (void *)objects; name; name = (void *)name->object.next) \
        if (name->object.alive && !strcmp(name->object.kind, #type))

/* Holds the device's one lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock), unused)) int guard = lock()
int lock(void);
void unlock(int *guard);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : breach(__VA_ARGS__))
__attribute__((noreturn, format(printf, 1, 2))) void breach(const char *format, ...);

/* These give null, with errno set, if the test refuses `verb` or too much would be locked. */
#define CREATE(type, verb, locked_bytes) create(#type, sizeof(struct type), verb, locked_bytes)
void *create(const char *kind, size_t size, const char *verb, size_t locked_bytes);
void depend(struct object *child, struct object *parent);
void acknowledge(struct object *object, unsigned events);
void destroy(struct object *object);

/* The live object around a structure of the header's. */
#define LIVE(type, pointer) ((struct type *)live(&OUTER(pointer, struct type, verbs)->object, #type))
struct object *live(struct object *object, const char *kind);

/* settings.c */

struct settings {
    uint64_t max_qp_wr, max_cqe, flow_steering, roce, locked_memory;
};
extern struct settings settings;

/* The error that the test wants from this call, or 0. */
int refusal(const char *verb);

/* events.c */

struct event {
    enum ibv_event_type type;
    struct object *subject;
    struct event *next;
};

/* A descriptor that is readable while events wait. */
struct event_queue {
    int fd;
    struct event *oldest;
};

extern bool device_is_dead;

void open_events(struct event_queue *queue);
void raise_event(struct event_queue *queue, enum ibv_event_type type, struct object *subject);
bool take_event(struct event_queue *queue, struct event *event);
void forget_events(struct event_queue *queue, struct object *subject);

/* The objects. */

struct context {
    struct object object;
    struct event_queue events;
    bool wired;
    struct verbs_context extended;
};

struct domain {
    struct object object;
    struct ibv_pd verbs;
};

struct region {
    struct object object;
    struct ibv_mr verbs;
    bool writable;
    /* Receives into it that the device may yet fill. */
    unsigned receives;
};

struct channel {
    struct object object;
    struct ibv_comp_channel verbs;
    struct event_queue events;
};

struct completion {
    struct ibv_wc wc;
    struct queue_pair *queue_pair;
};

struct completion_queue {
    struct object object;
    struct ibv_cq verbs;
    struct completion *ring;
    uint64_t added, polled;
    bool armed, overrun, has_unread_event;
};

struct receive {
    uint64_t id;
    struct ibv_sge bytes;
    struct region *region;
};

struct queue_pair {
    struct object object;
    struct ibv_qp verbs;
    uint8_t port;
    uint32_t depth;
    struct receive *ring;
    /* As on a ConnectX, a place in the ring is free only once its completion is polled. */
    uint64_t posted, completed, polled;
};

/* The fields that a rule can match, in network order. */
struct headers {
    struct ibv_flow_eth_filter ethernet;
    struct ibv_flow_ipv4_filter ipv4;
    struct ibv_flow_ipv6_filter ipv6;
    struct ibv_flow_tcp_udp_filter udp;
    uint8_t is_ipv4, is_ipv6, is_udp;
};

struct flow {
    struct object object;
    struct ibv_flow verbs;
    struct queue_pair *queue_pair;
    struct headers value, mask;
};

/* context.c */
struct context *live_context(struct ibv_context *context);

/* memory.c */
struct region *region_for(struct ibv_pd *domain, const struct ibv_sge *bytes);

/* completions.c */
uint32_t round_up_to_power_of_two(uint32_t number);
void add_completion(struct queue_pair *queue_pair, struct ibv_wc wc);
void purge_completions(struct queue_pair *queue_pair);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);

/* queue_pair.c */
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);
enum arrival receive_frame(struct queue_pair *queue_pair, const uint8_t *frame, size_t len,
                           unsigned flags);

/* flow.c */
struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr);
int destroy_flow(struct ibv_flow *flow);
