// The `rate` and `loans` workloads over UCX's active messages, with every byte read.
//
// `ucx_perftest` never writes its payload, and at most copies it out. Here the receiver sums each
// message where UCX leaves it, and with `loans` the sender first writes all of it.

#define _GNU_SOURCE
#include <getopt.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

// Sends in flight. One is written while another moves.
enum { WINDOW = 2, MAX_ADDRESS = 4096 };
static const uint64_t STEP = 0x9e3779b97f4a7c15;

static ucp_worker_h worker;
static size_t size;
static uint64_t received, expected_sum, *landing;
static void *rendezvous[WINDOW];
static unsigned announced, fetched;

// Not inlined, so that both loops are the plain vector loops that the other programs run.
__attribute__((noinline)) static void fill(uint64_t *words) {
    uint64_t value = 0;
    for (size_t index = 0, count = size / 8; index < count; index++, value += STEP) words[index] = value;
}

__attribute__((noinline)) static uint64_t sum(const void *message) {
    typedef uint64_t __attribute__((aligned(1))) unaligned;
    uint64_t total = 0;
    for (size_t index = 0; index < size / 8; index++) total += ((const unaligned *)message)[index];
    return total;
}

static void check(const void *message) { REQUIRE(sum(message) == expected_sum + received++); }

static void await(ucs_status_ptr_t request) {
    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    REQUIRE(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static ucs_status_t on_message(void *, const void *, size_t, void *data, size_t len,
                               const ucp_am_recv_param_t *param) {
    REQUIRE(len == size);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        rendezvous[announced++ % WINDOW] = data;
        return UCS_INPROGRESS;
    }
    check(data);
    return UCS_OK;
}

static void receive_until(uint64_t total) {
    while (received < total) {
        ucp_worker_progress(worker);
        for (; fetched < announced; fetched++) {
            await(ucp_am_recv_data_nbx(worker, rendezvous[fetched % WINDOW], landing, size,
                                       &(ucp_request_param_t){0}));
            check(landing);
        }
    }
}

static void send_range(ucp_ep_h peer, uint64_t **buffers, uint64_t first, uint64_t end, int writes) {
    ucs_status_ptr_t requests[WINDOW] = {0};
    for (uint64_t number = first; number < end; number++) {
        await(requests[number % WINDOW]);
        uint64_t *buffer = buffers[number % WINDOW];
        if (writes) fill(buffer);
        buffer[0] = number;
        requests[number % WINDOW] = ucp_am_send_nbx(peer, 0, NULL, 0, buffer, size, &(ucp_request_param_t){0});
    }
    for (int slot = 0; slot < WINDOW; slot++) await(requests[slot]);
}

// UCX may still have to send what it has taken.
static void await_signal(int socket) {
    char byte;
    while (recv(socket, &byte, 1, MSG_DONTWAIT) != 1) ucp_worker_progress(worker);
}

static int meet(const char *name, int is_server) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (!is_server) {
        REQUIRE(connect(fd, (void *)&address, sizeof address) == 0);
        return fd;
    }
    REQUIRE(bind(fd, (void *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
    printf("ready %s\n", name);
    fflush(stdout);
    return accept(fd, NULL, NULL);
}

static ucp_ep_h connect_over(int socket) {
    ucp_context_h context;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM};
    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_message};
    REQUIRE(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);

    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    static char theirs[MAX_ADDRESS];
    REQUIRE(ucp_worker_query(worker, &own) == UCS_OK && own.address_length <= MAX_ADDRESS);
    REQUIRE(write(socket, own.address, own.address_length) > 0 && read(socket, theirs, MAX_ADDRESS) > 0);
    ucp_ep_h peer;
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    REQUIRE(ucp_ep_create(worker, &to, &peer) == UCS_OK);
    return peer;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"size", 1, 0, 's'},    {"count", 1, 0, 'c'}, {"role", 1, 0, 'r'},
                                            {"timeout", 1, 0, 't'}, {"address", 1, 0, 'a'}, {0}};
    uint64_t count = 0;
    const char *address = NULL;
    int is_server = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        REQUIRE(option != '?');
        if (option == 's') size = strtoull(optarg, NULL, 10);
        if (option == 'c') count = strtoull(optarg, NULL, 10);
        if (option == 'r') is_server = !strcmp(optarg, "server");
        if (option == 't') alarm(atoi(optarg));
        if (option == 'a') address = optarg;
    }
    REQUIRE(optind < argc && address && size >= 64 && size % 64 == 0);
    int writes = !strcmp(argv[optind], "loans"), socket = meet(address, is_server);
    ucp_ep_h peer = connect_over(socket);
    uint64_t *buffers[WINDOW], warm_up = (count + 9) / 10;
    for (int slot = 0; slot < WINDOW; slot++) {
        REQUIRE((buffers[slot] = aligned_alloc(64, size)));
        fill(buffers[slot]);
    }
    expected_sum = sum(landing = buffers[0]);

    double seconds = 0;
    for (uint64_t first = 0, end = warm_up; first < warm_up + count; first = end, end += count) {
        double start = now();
        if (is_server) {
            receive_until(end);
            REQUIRE(write(socket, "", 1) == 1);
        } else {
            send_range(peer, buffers, first, end, writes);
            await_signal(socket);
        }
        seconds = now() - start;
    }
    printf("{\"messages\":%lu,\"seconds\":%f}\n", count, seconds);
}
