/* Event descriptors, and the asynchronous events that come through a context's. */
#include <fcntl.h>
#include <sys/eventfd.h>

#include "device.h"

bool device_is_dead;

void open_events(struct event_queue *queue) {
    queue->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
    REQUIRE(queue->fd >= 0, "descriptors have run out");
}

void raise_event(struct event_queue *queue, enum ibv_event_type type, struct object *subject) {
    struct event **end = &queue->oldest;
    while (*end)
        end = &(*end)->next;
    *end = malloc(sizeof **end);
    **end = (struct event){.type = type, .subject = subject};
    REQUIRE(!eventfd_write(queue->fd, 1), "the caller closed an event descriptor");
}

static struct event remove_event(struct event_queue *queue, struct event **place) {
    struct event event = **place;
    eventfd_t one;
    REQUIRE(!eventfd_read(queue->fd, &one), "the caller read an event descriptor itself");
    free(*place);
    *place = event.next;
    return event;
}

bool take_event(struct event_queue *queue, struct event *event) {
    if (!queue->oldest) {
        REQUIRE(fcntl(queue->fd, F_GETFL) & O_NONBLOCK, "reading an event would block");
        errno = EAGAIN;
        return false;
    }
    *event = remove_event(queue, &queue->oldest);
    if (event->subject) {
        event->subject->unacknowledged++;
        event->subject->reader = pthread_self();
    }
    return true;
}

void forget_events(struct event_queue *queue, struct object *subject) {
    for (struct event **place = &queue->oldest; *place;) {
        if ((*place)->subject == subject)
            remove_event(queue, place);
        else
            place = &(*place)->next;
    }
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out) {
    LOCKED;
    struct event event;
    if (!take_event(&live_context(context)->events, &event))
        return -1;
    out->event_type = event.type;
    if (event.type == IBV_EVENT_CQ_ERR)
        out->element.cq = &((struct completion_queue *)event.subject)->verbs;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    LOCKED;
    if (event->event_type == IBV_EVENT_CQ_ERR)
        acknowledge(&LIVE(completion_queue, event->element.cq)->object, 1);
}

void test_device_overrun(void) {
    LOCKED;
    EACH(completion_queue, queue) {
        queue->overrun = true;
        raise_event(&live_context(queue->verbs.context)->events, IBV_EVENT_CQ_ERR, &queue->object);
    }
}

void test_device_die(void) {
    LOCKED;
    device_is_dead = true;
    EACH(context, context) raise_event(&context->events, IBV_EVENT_DEVICE_FATAL, NULL);
}
