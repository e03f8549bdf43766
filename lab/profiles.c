/* Imposes the limits and quirks of a card on the lab's devices. docs/internals/lab.md lists the profiles.
 * It is included by shim.c, whose operations call the `profile_` functions. */

#define KIB 1024
#define PAGE (4 * KIB)

enum quirk {
    NO_SRQ = 1 << 0,
    NO_WINDOWS = 1 << 1,
    ONLY_TYPE_1_WINDOWS = 1 << 2,
    /* It claims windows, and cannot allocate one. */
    FALSE_WINDOWS = 1 << 3,
    NO_ATOMICS = 1 << 4,
    NO_DATAGRAMS = 1 << 5,
    NO_MULTICAST = 1 << 6,
    NO_CONNECTIONS = 1 << 7,
    BINDS_UP_TO_2_GIB = 1 << 8,
    REPORTS_DEPTH_0 = 1 << 9,
    CANNOT_QUERY_QP = 1 << 10,
    NO_MESSAGE_LIMIT = 1 << 11,
    IGNORES_INLINE = 1 << 12,
    LOWERS_INLINE = 1 << 13,
    /* It takes key 0 for a real one, even in an empty request. */
    RESERVES_KEY_0 = 1 << 14,
    /* All its queue pairs draw their incoming reads from one pool. */
    POOLS_READS = 1 << 15,
    /* Destroying a queue pair takes its completions out of their queues. */
    DESTROYS_COMPLETIONS = 1 << 16,
    /* It refuses posts to a queue pair that the program has moved to the error state. */
    REFUSES_AFTER_ERROR = 1 << 17,
    /* It never hears of a chain of 256 receives. */
    COUNTS_RECEIVES_IN_8_BITS = 1 << 18,
    /* It allocates windows, and refuses to bind one. */
    CANNOT_BIND = 1 << 19,
    /* It claims windows, and its firmware refuses one as invalid. */
    INVALID_WINDOWS = 1 << 20,
    /* Its completion queues hold 4,096 entries. */
    SHORT_COMPLETION_QUEUES = 1 << 21,
    /* It is neither InfiniBand nor iWARP, so rdma_cm does not serve it. */
    OWN_TRANSPORT = 1 << 22,
};

/* Room for 8 connections at the greatest depth, and for 32 at a quarter of it. */
#define READ_POOL 256

static const struct profile {
    const char *name;
    unsigned quirks;
    uint32_t max_inline;
    int reads_out, reads_in;
    /* The least that a send queue locks, and what it and a completion queue lock for each entry. */
    size_t least_ring, send_entry, completion_entry;
} profiles[] = {
    {"mlx5", DESTROYS_COMPLETIONS | BINDS_UP_TO_2_GIB, 316, 16, 16, PAGE, 256, 64},
    {"mlx5_shallow", DESTROYS_COMPLETIONS | BINDS_UP_TO_2_GIB | NO_ATOMICS, 0, 1, 1, PAGE, 256, 64},
    {"bnxt_re", DESTROYS_COMPLETIONS | FALSE_WINDOWS | NO_MULTICAST, 96, 126, 126, 20 * KIB, 128, 32},
    {"irdma_windows", DESTROYS_COMPLETIONS | NO_SRQ | NO_ATOMICS, 101, 8, 8, PAGE, 256, 64},
    {"irdma_false_windows", DESTROYS_COMPLETIONS | NO_SRQ | INVALID_WINDOWS | NO_ATOMICS, 101, 8, 8, PAGE, 256, 64},
    {"irdma", DESTROYS_COMPLETIONS | NO_SRQ | ONLY_TYPE_1_WINDOWS | NO_ATOMICS, 101, 255, 127, PAGE, 256, 64},
    {"irdma_iwarp", DESTROYS_COMPLETIONS | NO_SRQ | ONLY_TYPE_1_WINDOWS | NO_ATOMICS | NO_DATAGRAMS | REPORTS_DEPTH_0, 101, 255, 127, PAGE, 256, 64},
    {"cxgb4", ONLY_TYPE_1_WINDOWS | NO_ATOMICS | NO_DATAGRAMS | REPORTS_DEPTH_0 | RESERVES_KEY_0 | POOLS_READS, 280, 32, 32, PAGE, 256, 64},
    {"erdma", REFUSES_AFTER_ERROR | NO_SRQ | NO_WINDOWS | NO_DATAGRAMS, 96, 128, 128, PAGE, 128, 32},
    {"mana", REFUSES_AFTER_ERROR | COUNTS_RECEIVES_IN_8_BITS | SHORT_COMPLETION_QUEUES | NO_SRQ | NO_WINDOWS | NO_ATOMICS | NO_DATAGRAMS | CANNOT_QUERY_QP | NO_MESSAGE_LIMIT | IGNORES_INLINE, 512, 16, 16, PAGE, 128, 64},
    {"mana_windows", CANNOT_BIND | NO_SRQ | NO_ATOMICS | NO_DATAGRAMS, 512, 16, 16, PAGE, 128, 64},
    {"hns", DESTROYS_COMPLETIONS | NO_WINDOWS | NO_MULTICAST | LOWERS_INLINE, 0, 1, 1, PAGE, 64, 32},
    {"qedr", NO_WINDOWS | NO_DATAGRAMS, 256, 16, 16, PAGE, 64, 32},
    {"efa", OWN_TRANSPORT | NO_SRQ | NO_WINDOWS | NO_ATOMICS | NO_CONNECTIONS, 32, 0, 0, PAGE, 64, 32},
};

/* Set before the libraries are first used. */
static const struct profile *profile;

static bool has(enum quirk quirk) { return profile && (profile->quirks & quirk); }

void shim_impose(const char *name) {
    for (size_t index = 0; index < sizeof profiles / sizeof *profiles; index++)
        if (strcmp(profiles[index].name, name) == 0)
            profile = &profiles[index];
    if (!profile) {
        fprintf(stderr, "there is no profile named %s\n", name);
        abort();
    }
}

/* A card's rings are locked memory. Registering as much has the kernel count it in the same way. */
struct ring {
    struct ring *next;
    void *owner;
    struct ibv_mr *region;
    int reads;
};

static pthread_mutex_t rings_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ring *rings;

static size_t ring_len(size_t entries, size_t entry_len) {
    size_t len = PAGE;
    while (len < entries * entry_len)
        len *= 2;
    return len;
}

static bool lock_ring(void *owner, struct ibv_context *context, size_t len) {
    void *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_pd *domain = ibv_alloc_pd(context);
    struct ibv_mr *region = domain ? ibv_reg_mr(domain, bytes, len, IBV_ACCESS_LOCAL_WRITE) : NULL;
    if (!region) {
        if (domain)
            ibv_dealloc_pd(domain);
        munmap(bytes, len);
        return false;
    }
    struct ring *ring = malloc(sizeof *ring);
    pthread_mutex_lock(&rings_lock);
    *ring = (struct ring){.next = rings, .owner = owner, .region = region};
    rings = ring;
    pthread_mutex_unlock(&rings_lock);
    return true;
}

static void unlock_ring(void *owner) {
    pthread_mutex_lock(&rings_lock);
    struct ring **link = &rings;
    while (*link && (*link)->owner != owner)
        link = &(*link)->next;
    struct ring *ring = *link;
    if (ring)
        *link = ring->next;
    pthread_mutex_unlock(&rings_lock);
    if (ring) {
        struct ibv_mr region = *ring->region;
        ibv_dereg_mr(ring->region);
        ibv_dealloc_pd(region.pd);
        munmap(region.addr, region.length);
        free(ring);
    }
}

static void *refused(int code) {
    errno = code;
    return NULL;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    int result = REAL(ibv_query_device)(context, attr);
    if (result || !profile)
        return result;
    attr->vendor_id = 0;
    unsigned type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (has(NO_WINDOWS | ONLY_TYPE_1_WINDOWS))
        attr->device_cap_flags &= ~(type_2 | (has(NO_WINDOWS) ? IBV_DEVICE_MEM_WINDOW : 0));
    if (has(SHORT_COMPLETION_QUEUES))
        attr->max_cqe = 4096;
    if (has(NO_SRQ))
        attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (has(NO_ATOMICS))
        attr->atomic_cap = IBV_ATOMIC_NONE;
    attr->max_qp_init_rd_atom = MIN(attr->max_qp_init_rd_atom, profile->reads_out);
    attr->max_qp_rd_atom = MIN(attr->max_qp_rd_atom, profile->reads_in);
    return 0;
}

#undef ibv_query_port
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    int result = REAL(ibv_query_port)(context, port, attr);
    if (has(NO_MESSAGE_LIMIT))
        ((struct ibv_port_attr *)attr)->max_msg_sz = 0;
    return result;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *initial) {
    if (has(CANNOT_QUERY_QP))
        return EOPNOTSUPP;
    int result = REAL(ibv_query_qp)(qp, attr, mask, initial);
    if (has(REPORTS_DEPTH_0) && qp->context->device->transport_type == IBV_TRANSPORT_IWARP)
        attr->max_rd_atomic = attr->max_dest_rd_atomic = 0;
    return result;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) {
    return has(NO_MULTICAST) ? EOPNOTSUPP : REAL(ibv_attach_mcast)(qp, gid, lid);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *key, struct ibv_comp_channel *channel, int vector) {
    struct ibv_cq *cq = REAL(ibv_create_cq)(context, entries, key, channel, vector);
    if (!cq || !profile || lock_ring(cq, context, ring_len(entries + 1, profile->completion_entry)))
        return cq;
    REAL(ibv_destroy_cq)(cq);
    return refused(ENOMEM);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attr) {
    if (has(NO_SRQ))
        return refused(EOPNOTSUPP);
    size_t len = ring_len(attr->attr.max_wr + 1, 64);
    struct ibv_srq *srq = REAL(ibv_create_srq)(domain, attr);
    if (!srq || !profile || lock_ring(srq, domain->context, len))
        return srq;
    REAL(ibv_destroy_srq)(srq);
    return refused(ENOMEM);
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    unlock_ring(srq);
    return REAL(ibv_destroy_srq)(srq);
}

static struct ibv_qp *profile_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr) {
    if (!profile)
        return REAL(ibv_create_qp)(domain, attr);
    if (has(attr->qp_type == IBV_QPT_UD ? NO_DATAGRAMS : NO_CONNECTIONS))
        return refused(EOPNOTSUPP);
    struct ibv_qp_cap asked = attr->cap;
    if (asked.max_inline_data > profile->max_inline && !has(LOWERS_INLINE))
        return refused(EINVAL);
    struct ibv_qp *qp = REAL(ibv_create_qp)(domain, attr);
    if (!qp)
        return NULL;
    attr->cap.max_inline_data = MIN(attr->cap.max_inline_data, profile->max_inline);
    size_t len = MAX(profile->least_ring, ring_len(asked.max_send_wr, profile->send_entry));
    /* A queue pair of one receive stands for one that has a shared queue. */
    if (lock_ring(qp, domain->context, len + (asked.max_recv_wr > 1 ? ring_len(asked.max_recv_wr, 32) : 0)))
        return qp;
    REAL(ibv_destroy_qp)(qp);
    return refused(ENOMEM);
}

static int profile_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (!has(POOLS_READS) || !(mask & IBV_QP_MAX_DEST_RD_ATOMIC))
        return 0;
    int taken = 0;
    pthread_mutex_lock(&rings_lock);
    for (struct ring *ring = rings; ring; ring = ring->next) {
        if (ring->owner == qp)
            ring->reads = attr->max_dest_rd_atomic;
        taken += ring->region->context == qp->context ? ring->reads : 0;
    }
    pthread_mutex_unlock(&rings_lock);
    return taken > READ_POOL ? ENOMEM : 0;
}

/* Gives the error for a post to a queue pair whose state the card would refuse. */
static int profile_post(struct ibv_qp *qp) {
    return has(REFUSES_AFTER_ERROR) && qp->state == IBV_QPS_ERR ? EINVAL : 0;
}

/* Gives the error for a request that the card would refuse. */
static int profile_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr) {
    /* On iWARP the kernel moves the state, and the library does not learn of it. */
    if (profile && qp->context->device->transport_type == IBV_TRANSPORT_IB && qp->state < IBV_QPS_RTS)
        return EINVAL;
    if (has(CANNOT_BIND) && wr->opcode == IBV_WR_BIND_MW)
        return EINVAL;
    size_t len = wr->num_sge ? wr->sg_list->length : 0;
    if (has(IGNORES_INLINE))
        wr->send_flags &= ~IBV_SEND_INLINE;
    if (profile && (wr->send_flags & IBV_SEND_INLINE) && len > profile->max_inline)
        return EINVAL;
    if (has(BINDS_UP_TO_2_GIB) && wr->opcode == IBV_WR_BIND_MW && wr->bind_mw.bind_info.length > 1ul << 31)
        return EOPNOTSUPP;
    bool is_one_sided = wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_READ;
    return has(RESERVES_KEY_0) && is_one_sided && wr->wr.rdma.rkey == 0 ? EINVAL : profile_post(qp);
}

static struct ibv_mw *refuse_window(struct ibv_pd *domain, enum ibv_mw_type type) {
    (void)domain, (void)type;
    return refused(EINVAL);
}

static void profile_open(struct ibv_context *context) {
    if (has(OWN_TRANSPORT))
        context->device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
    if (has(INVALID_WINDOWS))
        context->ops.alloc_mw = refuse_window;
    if (has(NO_WINDOWS | ONLY_TYPE_1_WINDOWS | FALSE_WINDOWS))
        context->ops.alloc_mw = NULL;
}
