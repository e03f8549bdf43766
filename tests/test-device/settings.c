/* What the test has asked the device to be, and to refuse. */
#include <stdio.h>

#include "device.h"

/* The depths are a ConnectX-5's. */
struct settings settings = {
    .max_qp_wr = 32768,
    .max_cqe = 4194303,
    .flow_steering = true,
    .roce = true,
    .locked_memory = UINT64_MAX,
};

static struct {
    char verb[32];
    unsigned skip;
    int error;
} planned;

void test_device_set(const char *name, uint64_t value) {
    LOCKED;
#define SETTING(field) !strcmp(name, #field) ? &settings.field:
    uint64_t *setting = SETTING(max_qp_wr) SETTING(max_cqe) SETTING(flow_steering) SETTING(roce)
        SETTING(locked_memory) NULL;
    REQUIRE(setting, "there is no setting %s", name);
    *setting = value;
}

void test_device_refuse(const char *verb, unsigned skip, int error) {
    LOCKED;
    REQUIRE(!planned.error, "%s was to be refused, and was never called", planned.verb);
    snprintf(planned.verb, sizeof planned.verb, "%s", verb);
    planned.skip = skip;
    planned.error = error;
}

int refusal(const char *verb) {
    if (!planned.error || strcmp(verb, planned.verb) || planned.skip--)
        return 0;
    int error = planned.error;
    planned.error = 0;
    return error;
}
