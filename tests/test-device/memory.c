/* Protection domains and memory regions. */
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    LOCKED;
    struct domain *domain = CREATE(domain, "ibv_alloc_pd", 0);
    if (!domain)
        return NULL;
    depend(&domain->object, &live_context(context)->object);
    domain->verbs.context = context;
    return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    destroy(&LIVE(domain, pd)->object);
    return 0;
}

static size_t page_offset(const void *address) { return (uintptr_t)address % getpagesize(); }

static bool is_mapped(char *start, size_t len) {
    return !msync(start - page_offset(start), len + page_offset(start), MS_ASYNC);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    LOCKED;
    static uint32_t last_key;
    REQUIRE(len && is_mapped(start, len), "memory was registered that is not mapped");
    size_t pages = (page_offset(start) + len + getpagesize() - 1) / getpagesize();
    struct region *region = CREATE(region, "ibv_reg_mr", pages * getpagesize());
    if (!region)
        return NULL;
    depend(&region->object, &LIVE(domain, pd)->object);
    region->writable = access & IBV_ACCESS_LOCAL_WRITE;
    region->verbs = (struct ibv_mr){
        .context = pd->context, .pd = pd, .addr = start, .length = len, .lkey = ++last_key};
    return &region->verbs;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct region *region = LIVE(region, mr);
    REQUIRE(!region->receives, "a region was deregistered with receives posted into it");
    REQUIRE(is_mapped(mr->addr, mr->length), "memory was unmapped while it was registered");
    destroy(&region->object);
    return 0;
}

struct region *region_for(struct ibv_pd *domain, const struct ibv_sge *bytes) {
    EACH(region, region) {
        if (region->verbs.lkey != bytes->lkey)
            continue;
        uintptr_t start = (uintptr_t)region->verbs.addr;
        REQUIRE(region->verbs.pd == domain, "a receive is in another protection domain");
        REQUIRE(region->writable, "a receive is in a region that is not writable");
        REQUIRE(bytes->addr >= start && bytes->addr + bytes->length <= start + region->verbs.length,
                "a receive is outside its region");
        return region;
    }
    breach("a receive has the key of no region");
}
