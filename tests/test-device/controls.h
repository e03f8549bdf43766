/* What a test can do to the test device, besides the verbs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum arrival { ARRIVAL_UNMATCHED, ARRIVAL_RECEIVED, ARRIVAL_LOST };

/* A frame comes in on the wired port. One that no rule matches is the kernel's. */
enum arrival test_device_inject(const uint8_t *frame, size_t len, bool vouch_for_checksums);

/* Lets `skip` calls of `verb` pass, and fails the next with `error`. For "ibv_post_recv" it counts
 * requests, and "doorbell" fails a post without blaming one. */
void test_device_refuse(const char *verb, unsigned skip, int error);

/* Every completion queue overruns: it keeps what it holds, and loses what comes. */
void test_device_overrun(void);

/* The device dies, and flushes nothing. */
void test_device_die(void);

/* Changes "max_qp_wr", "max_cqe", "flow_steering", "roce" or "locked_memory", which is in bytes. */
void test_device_set(const char *name, uint64_t value);

/* How many objects of a kind exist, such as "flow". */
unsigned test_device_count(const char *kind);

/* Returns once no object exists. If some stay, that is a breach. */
void test_device_await_idle(void);
