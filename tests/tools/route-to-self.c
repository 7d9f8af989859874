/* Preloaded, this lets Linux's datagram rsockets run on RoCE. They make an address handle for
 * themselves from a LID, which fails there. This gives it the port's IPv4 address instead. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>

#include <infiniband/verbs.h>

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *asked)
{
    struct ibv_ah *(*next)(struct ibv_pd *, struct ibv_ah_attr *) = dlvsym(RTLD_NEXT, "ibv_create_ah", "IBVERBS_1.1");
    struct ibv_ah_attr way = *asked;
    for (int index = 0; !way.is_global && !ibv_query_gid(pd->context, way.port_num, index, &way.grh.dgid); index++) {
        way.grh.sgid_index = index, way.grh.hop_limit = 64;
        way.is_global = IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&way.grh.dgid);
    }
    return next(pd, &way);
}
