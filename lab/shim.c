/* Preloaded over the real libraries in every process of lab/test, to keep the rules that cards have and
 * the software devices do not. tests/tests/lab_faults/shim.rs describes the controls.
 *
 * - An arm has no effect until the previous arm's event has been read (mlx5, mlx4, hns, erdma, efa).
 * - A send queue has just the slots that were asked for, and only polling a completion frees them (mlx5,
 *   bnxt_re, qedr, mana).
 * - A failed completion's opcode, length and flags are garbage, as is a send's length (any card).
 *
 * LAB_PROFILE names a card of profiles.c, and adds these:
 *
 * - Only polling frees a receive queue's slots, too (bnxt_re, qedr, mana).
 * - A send is refused until its queue pair is ready to send (hns, qedr, mana, efa).
 * - Destroying a queue pair removes its completions (mlx5, irdma, bnxt_re, hns).
 * - A post is refused once the program has failed the queue pair (mana, erdma). */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define REAL(name) ((typeof(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))
#define REAL_CM(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

#include "profiles.c"

enum posts { SENDS, RECEIVES };
enum refusal { NAMED, SILENT, VAGUE };

struct pair {
    struct pair *next;
    struct ibv_qp *qp;
    /* Requests posted, and those whose slots are free again. */
    uint64_t posted, freed;
    uint32_t depth;
    /* How many more receives it takes under a profile. Without one, tests overrun queues on purpose. */
    uint32_t receive_room;
    bool signals_all;
    bool signalled[];
};

struct queue {
    struct queue *next;
    struct ibv_cq *cq;
    /* It was armed, and no event has been read since. */
    bool awaits_read;
    /* Its queue pairs come of `ibv_create_qp`. The shim does not see those of the extended call. */
    bool has_known_pairs;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Both devices have the same driver. */
static struct ibv_context_ops driver;
static struct pair *pairs;
static struct queue *queues;
static uint32_t most_slots;
static struct { const char *device; enum posts posts; enum refusal how; } refusal;
/* The keys of completion queues that give nothing more. Unlike addresses, they are never reused. */
static void *stalled[16];
static size_t stalled_count;
static const char *_Atomic doomed;
static _Atomic bool stop_in_handshake;

static _Atomic bool lacks_ack_timeout, protects_forks;
static _Thread_local uint32_t blocked_here;
static struct { _Atomic uint8_t service_level, ack_timeout; } last;

static bool is(struct ibv_context *context, const char *device) {
    return device && strcmp(context->device->name, device) == 0;
}

__attribute__((constructor)) static void start(void) {
    if (getenv("LAB_PROFILE"))
        shim_impose(getenv("LAB_PROFILE"));
}

/* A lookup in a handle ignores what is preloaded, so this hands out the shim, which links both. */
void *dlopen(const char *file, int flags) {
    Dl_info shim;
    bool is_wrapped = file && (strcmp(file, "libibverbs.so.1") == 0 || strcmp(file, "librdmacm.so.1") == 0);
    if (is_wrapped && dladdr(start, &shim))
        file = shim.dli_fname;
    return ((typeof(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(file, flags);
}

static struct queue **find_queue(struct ibv_cq *cq) {
    struct queue **link = &queues;
    while (*link && (*link)->cq != cq)
        link = &(*link)->next;
    return link;
}

static struct queue *queue_of(struct ibv_cq *cq) {
    struct queue **link = find_queue(cq);
    if (!*link) {
        *link = malloc(sizeof **link);
        **link = (struct queue){.cq = cq};
    }
    return *link;
}

static struct pair **find(struct ibv_context *context, uint32_t number) {
    struct pair **link = &pairs;
    while (*link && ((*link)->qp->context != context || (*link)->qp->qp_num != number))
        link = &(*link)->next;
    return link;
}

static bool takes_refusal(struct ibv_context *context, enum posts posts, bool is_chain) {
    bool is_due = is_chain && refusal.posts == posts && is(context, refusal.device);
    if (is_due)
        refusal.device = NULL;
    return is_due;
}

/* Posts the chain at `wr` with `call`, or as much of it as a refusal allows. */
#define POST(context, posts, call)                                                                 \
    ({                                                                                             \
        typeof(wr) second = wr->next;                                                              \
        bool refuses = takes_refusal(context, posts, second);                                      \
        if (refuses && refusal.how != VAGUE)                                                       \
            wr->next = NULL;                                                                       \
        int result = call;                                                                         \
        wr->next = second;                                                                         \
        if (refuses && result == 0) {                                                              \
            *bad = refusal.how == VAGUE ? NULL : second;                                           \
            result = refusal.how == SILENT ? 0 : ENOMEM;                                           \
        }                                                                                          \
        result;                                                                                    \
    })

static int post_within_slots(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct pair *pair = *find(qp->context, qp->qp_num);
    if (!pair)
        return driver.post_send(qp, wr, bad);
    for (struct ibv_send_wr *each = wr; each; each = each->next) {
        int code = pair->posted - pair->freed == pair->depth ? ENOMEM : profile_post_send(qp, each);
        if (code) {
            *bad = wr;
            return code;
        }
        pair->signalled[pair->posted++ % pair->depth] = pair->signals_all || (each->send_flags & IBV_SEND_SIGNALED);
    }
    if (pair->posted - pair->freed > most_slots)
        most_slots = pair->posted - pair->freed;
    return driver.post_send(qp, wr, bad);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    pthread_mutex_lock(&lock);
    int outcome = POST(qp->context, SENDS, post_within_slots(qp, wr, bad));
    pthread_mutex_unlock(&lock);
    return outcome;
}

static int receive_within_slots(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct pair *pair = *find(qp->context, qp->qp_num);
    if (!pair)
        return driver.post_recv(qp, wr, bad);
    uint32_t count = 0;
    for (struct ibv_recv_wr *each = wr; each; each = each->next)
        count++;
    int code = profile && count > pair->receive_room ? ENOMEM : profile_post(qp);
    if (code) {
        *bad = wr;
        return code;
    }
    pair->receive_room -= count;
    return has(COUNTS_RECEIVES_IN_8_BITS) && count % 256 == 0 ? 0 : driver.post_recv(qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    pthread_mutex_lock(&lock);
    int outcome = POST(qp->context, RECEIVES, receive_within_slots(qp, wr, bad));
    pthread_mutex_unlock(&lock);
    return outcome;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    pthread_mutex_lock(&lock);
    int outcome = POST(srq->context, RECEIVES, driver.post_srq_recv(srq, wr, bad));
    pthread_mutex_unlock(&lock);
    return outcome;
}

/* Frees the slots that a completion stands for, and spoils the fields that a card leaves unwritten. */
static void complete(struct pair *pair, struct ibv_wc *wc) {
    if (wc->status != IBV_WC_SUCCESS) {
        /* It may have been a receive. */
        pair->receive_room++;
        wc->opcode = IBV_WC_RECV;
        wc->byte_len = 64;
        wc->wc_flags = ~0u;
    } else if (wc->opcode & IBV_WC_RECV) {
        pair->receive_room++;
    } else {
        while (pair->freed < pair->posted && !pair->signalled[pair->freed++ % pair->depth])
            continue;
        if (wc->opcode == IBV_WC_SEND || wc->opcode == IBV_WC_RDMA_WRITE)
            wc->byte_len = 64;
    }
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *into) {
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < stalled_count; index++)
        if (stalled[index] == cq->cq_context)
            room = 0;
    int count = 0, polled = 0;
    while (count < room && (polled = driver.poll_cq(cq, 1, &into[count])) > 0) {
        struct pair *pair = *find(cq->context, into[count].qp_num);
        if (pair)
            complete(pair, &into[count]);
        if (pair || !has(DESTROYS_COMPLETIONS) || !queue_of(cq)->has_known_pairs)
            count++;
    }
    pthread_mutex_unlock(&lock);
    return polled < 0 ? polled : count;
}

/* On mlx5 and others an arm carries a number, which only reading an event advances. An arm that
 * repeats the number has no effect, even if the event has fired. */
static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    pthread_mutex_lock(&lock);
    struct queue *queue = queue_of(cq);
    bool is_repeated = queue->awaits_read;
    queue->awaits_read = true;
    typeof(driver.req_notify_cq) arm = driver.req_notify_cq;
    pthread_mutex_unlock(&lock);
    return is_repeated ? 0 : arm(cq, solicited_only);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **key) {
    int result = REAL(ibv_get_cq_event)(channel, cq, key);
    if (result == 0) {
        pthread_mutex_lock(&lock);
        queue_of(*cq)->awaits_read = false;
        pthread_mutex_unlock(&lock);
    }
    return result;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    pthread_mutex_lock(&lock);
    struct queue **link = find_queue(cq), *queue = *link;
    if (queue)
        *link = queue->next;
    pthread_mutex_unlock(&lock);
    free(queue);
    unlock_ring(cq);
    return REAL(ibv_destroy_cq)(cq);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    blocked_here++;
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) {
        pthread_mutex_lock(&lock);
        driver = context->ops;
        pthread_mutex_unlock(&lock);
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
        context->ops.post_srq_recv = post_srq_recv;
        context->ops.poll_cq = poll_cq;
        context->ops.req_notify_cq = req_notify_cq;
        profile_open(context);
    }
    return context;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr) {
    uint32_t depth = attr->cap.max_send_wr, receives = attr->cap.max_recv_wr;
    struct ibv_qp *qp = profile_create_qp(domain, attr);
    if (qp) {
        struct pair *pair = malloc(sizeof *pair + depth);
        pthread_mutex_lock(&lock);
        *pair = (struct pair){.next = pairs, .qp = qp, .depth = depth, .receive_room = receives, .signals_all = attr->sq_sig_all};
        pairs = pair;
        queue_of(attr->send_cq)->has_known_pairs = queue_of(attr->recv_cq)->has_known_pairs = true;
        pthread_mutex_unlock(&lock);
    }
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    pthread_mutex_lock(&lock);
    struct pair **link = find(qp->context, qp->qp_num), *pair = *link;
    if (pair)
        *link = pair->next;
    pthread_mutex_unlock(&lock);
    free(pair);
    unlock_ring(qp);
    return REAL(ibv_destroy_qp)(qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    bool is_connecting = (mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RTR;
    if (stop_in_handshake && is_connecting)
        raise(SIGSTOP);
    if (is_connecting)
        last.service_level = attr->ah_attr.sl;
    if (mask & IBV_QP_TIMEOUT)
        last.ack_timeout = attr->timeout;
    if (is_connecting || (mask & IBV_QP_MIN_RNR_TIMER))
        blocked_here++;
    return profile_modify_qp(qp, attr, mask) ?: REAL(ibv_modify_qp)(qp, attr, mask);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    int result = REAL(ibv_get_async_event)(context, event);
    if (result == 0 && event->event_type == IBV_EVENT_GID_CHANGE && is(context, doomed))
        event->event_type = IBV_EVENT_DEVICE_FATAL;
    return result;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout) {
    blocked_here++;
    return REAL_CM(rdma_resolve_route)(id, timeout);
}

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t len) {
    if (!lacks_ack_timeout || level != RDMA_OPTION_ID || name != RDMA_OPTION_ID_ACK_TIMEOUT)
        return REAL_CM(rdma_set_option)(id, level, name, value, len);
    errno = ENOSYS;
    return -1;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return protects_forks ? IBV_FORK_ENABLED : ((typeof(&ibv_is_fork_initialized))dlsym(RTLD_NEXT, __func__))();
}

void shim_age_kernel(void) { lacks_ack_timeout = protects_forks = true; }

void shim_refuse(const char *device, enum posts posts, enum refusal how) {
    pthread_mutex_lock(&lock);
    refusal = (typeof(refusal)){device, posts, how};
    pthread_mutex_unlock(&lock);
}

int shim_overrun(const char *device) {
    int failures = 0;
    pthread_mutex_lock(&lock);
    for (struct pair *pair = pairs; pair; pair = pair->next) {
        if (is(pair->qp->context, device) && stalled_count < sizeof stalled / sizeof *stalled) {
            struct ibv_cq *cq = pair->qp->recv_cq;
            struct ibv_wc dropped;
            while (driver.poll_cq(cq, 1, &dropped) > 0)
                continue;
            stalled[stalled_count++] = cq->cq_context;
            failures += ibv_resize_cq(cq, 1) != 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return failures;
}

void shim_doom(const char *device) { doomed = device; }

void shim_stop_in_handshake(void) { stop_in_handshake = true; }

/* The longest regions that any queue pair of their domain could read, and write. */
static _Atomic size_t longest_open[2];

static _Atomic size_t longest_region = SIZE_MAX;

void shim_limit_regions(size_t len) { longest_region = len; }

#undef ibv_reg_mr
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t len, int access) {
    for (int is_write = 0; is_write < 2; is_write++)
        if (access & (is_write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ))
            longest_open[is_write] = MAX(longest_open[is_write], len);
    return len > longest_region ? refused(ENOMEM) : REAL(ibv_reg_mr)(domain, start, len, access);
}

size_t shim_longest_open(int is_write) { return longest_open[is_write]; }

uint32_t shim_most_slots(void) {
    pthread_mutex_lock(&lock);
    uint32_t most = most_slots;
    pthread_mutex_unlock(&lock);
    return most;
}

uint32_t shim_blocked_here(void) { return blocked_here; }

uint8_t shim_service_level(void) { return last.service_level; }

uint8_t shim_ack_timeout(void) { return last.ack_timeout; }
