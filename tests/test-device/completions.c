/* Completion queues and their channels. */
#include <unistd.h>

#include "device.h"

/* What a card locks for each entry. */
#define ENTRY_BYTES 64

uint32_t round_up_to_power_of_two(uint32_t number) {
    uint32_t power = 1;
    while (power < number)
        power *= 2;
    return power;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    LOCKED;
    struct channel *channel = CREATE(channel, "ibv_create_comp_channel", 0);
    if (!channel)
        return NULL;
    depend(&channel->object, &live_context(context)->object);
    open_events(&channel->events);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = channel->events.fd};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    LOCKED;
    destroy(&LIVE(channel, channel)->object);
    REQUIRE(!close(channel->fd), "the caller closed an event descriptor");
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    REQUIRE(depth >= 1 && (uint64_t)depth <= settings.max_cqe, "%d entries are out of range", depth);
    REQUIRE(vector >= 0 && vector < context->num_comp_vectors, "there is no vector %d", vector);
    REQUIRE(!channel || channel->context == context, "a channel is of another context");
    size_t locked = (size_t)round_up_to_power_of_two(depth + 1) * ENTRY_BYTES;
    struct completion_queue *queue = CREATE(completion_queue, "ibv_create_cq", locked);
    if (!queue)
        return NULL;
    depend(&queue->object, &live_context(context)->object);
    if (channel)
        depend(&queue->object, &LIVE(channel, channel)->object);
    /* A card may have room for more, but promises only this. */
    queue->ring = calloc(depth, sizeof *queue->ring);
    queue->verbs = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = depth};
    return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    struct completion_queue *queue = LIVE(completion_queue, cq);
    forget_events(&live_context(cq->context)->events, &queue->object);
    if (cq->channel)
        forget_events(&LIVE(channel, cq->channel)->events, &queue->object);
    destroy(&queue->object);
    free(queue->ring);
    return 0;
}

static struct completion *entry(struct completion_queue *queue, uint64_t position) {
    return &queue->ring[position % queue->verbs.cqe];
}

void add_completion(struct queue_pair *queue_pair, struct ibv_wc wc) {
    struct completion_queue *queue = LIVE(completion_queue, queue_pair->verbs.recv_cq);
    if (queue->overrun || device_is_dead)
        return;
    REQUIRE(queue->added - queue->polled < (uint64_t)queue->verbs.cqe, "a completion queue overran");
    *entry(queue, queue->added++) = (struct completion){wc, queue_pair};
    if (queue->armed)
        raise_event(&LIVE(channel, queue->verbs.channel)->events, 0, &queue->object);
    queue->has_unread_event |= queue->armed;
    queue->armed = false;
}

/* As on a ConnectX, a queue pair takes its completions with it. */
void purge_completions(struct queue_pair *queue_pair) {
    struct completion_queue *queue = LIVE(completion_queue, queue_pair->verbs.recv_cq);
    uint64_t kept = queue->polled;
    for (uint64_t position = queue->polled; position < queue->added; position++)
        if (entry(queue, position)->queue_pair != queue_pair)
            *entry(queue, kept++) = *entry(queue, position);
    queue->added = kept;
}

int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc) {
    LOCKED;
    struct completion_queue *queue = LIVE(completion_queue, cq);
    if (refusal("ibv_poll_cq"))
        return -2;
    int count = 0;
    while (count < room && queue->polled < queue->added) {
        struct completion *completion = entry(queue, queue->polled++);
        completion->queue_pair->polled++;
        wc[count++] = completion->wc;
    }
    return count;
}

/* What is in the queue already raises no event. As on a ConnectX, an arm carries a number that only
 * reading an event advances, so one that is made before the last event was read has no effect. */
int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    LOCKED;
    REQUIRE(cq->channel, "a completion queue with no channel was armed");
    REQUIRE(!solicited_only, "no frame is solicited");
    int error = refusal("ibv_req_notify_cq");
    struct completion_queue *queue = LIVE(completion_queue, cq);
    queue->armed |= !error && !queue->has_unread_event;
    return error;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    LOCKED;
    struct event event;
    if (!take_event(&LIVE(channel, channel)->events, &event))
        return -1;
    struct completion_queue *queue = (struct completion_queue *)event.subject;
    queue->has_unread_event = false;
    *cq = &queue->verbs;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned events) {
    LOCKED;
    acknowledge(&LIVE(completion_queue, cq)->object, events);
}
