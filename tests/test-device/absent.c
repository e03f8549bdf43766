/* Verbs that a caller looks up, but has no reason to call for raw packets. */

__attribute__((noreturn)) void breach(const char *format, ...);

#define ABSENT(verb) \
    void verb(void) { breach("the test device has no %s", #verb); }

ABSENT(ibv_attach_mcast)
ABSENT(ibv_create_ah)
ABSENT(ibv_create_srq)
ABSENT(ibv_destroy_ah)
ABSENT(ibv_destroy_srq)
ABSENT(ibv_detach_mcast)
ABSENT(ibv_query_port)
ABSENT(ibv_query_qp)
