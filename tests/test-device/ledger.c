/* The life of every object: the order of destruction, locked memory, and leaks. */
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "device.h"

/* Only something that would never happen takes this long. */
#define PATIENCE_SECONDS 20

struct object *objects;
static size_t locked_in_all;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

int lock(void) { return pthread_mutex_lock(&mutex); }

void unlock(int *guard) {
    (void)guard;
    pthread_mutex_unlock(&mutex);
}

static bool await_change(void) {
    struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    return pthread_cond_timedwait(&changed, &mutex, &deadline) == 0;
}

void breach(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("test device: breach: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

void *create(const char *kind, size_t size, const char *verb, size_t locked_bytes) {
    int error = refusal(verb);
    if (!error && locked_in_all + locked_bytes > settings.locked_memory)
        error = settings.locked_memory ? ENOMEM : EPERM;
    if (error) {
        errno = error;
        return NULL;
    }
    struct object *object = calloc(1, size);
    *object = (struct object){
        .kind = kind, .alive = true, .locked_bytes = locked_bytes, .next = objects};
    locked_in_all += locked_bytes;
    return objects = object;
}

void depend(struct object *child, struct object *parent) {
    struct object **place = child->parents;
    while (*place)
        place++;
    *place = parent;
    parent->children++;
}

struct object *live(struct object *object, const char *kind) {
    REQUIRE(!strcmp(object->kind, kind), "a %s was passed for a %s", object->kind, kind);
    REQUIRE(object->alive, "a %s was used after it was destroyed", kind);
    return object;
}

void acknowledge(struct object *object, unsigned events) {
    REQUIRE(events <= object->unacknowledged, "an event was acknowledged twice");
    object->unacknowledged -= events;
    pthread_cond_broadcast(&changed);
}

void destroy(struct object *object) {
    REQUIRE(!object->children, "a %s was destroyed while it was in use", object->kind);
    while (object->unacknowledged)
        REQUIRE(!pthread_equal(object->reader, pthread_self()) && await_change(),
                "a %s was destroyed with an event unacknowledged", object->kind);
    object->alive = false;
    locked_in_all -= object->locked_bytes;
    for (size_t index = 0; index < 3 && object->parents[index]; index++)
        object->parents[index]->children--;
    pthread_cond_broadcast(&changed);
}

unsigned test_device_count(const char *kind) {
    LOCKED;
    unsigned count = 0;
    for (struct object *object = objects; object; object = object->next)
        count += object->alive && !strcmp(object->kind, kind);
    return count;
}

static struct object *any_alive(void) {
    struct object *object = objects;
    while (object && !object->alive)
        object = object->next;
    return object;
}

void test_device_await_idle(void) {
    LOCKED;
    for (struct object *object; (object = any_alive());)
        REQUIRE(await_change(), "a %s was leaked", object->kind);
}

__attribute__((destructor)) static void check_for_leaks(void) {
    LOCKED;
    struct object *object = any_alive();
    REQUIRE(!object, "a %s was leaked", object->kind);
}
