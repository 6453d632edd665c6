// Sends the host one token's routes, and then their number. It is one block, with a warp for each router. See relay.rs.

struct Arguments {
    // With HELPED, the experts' input goes to the host too.
    DEVICE const uint4* source;
    DEVICE const uint4* norm;
    DEVICE uint4* input;
    // The GPU's own copy.
    DEVICE Pick* picks;
    DEVICE volatile u32* asked;
    u64 number;
    // They write to the host. The second has no logits unless it has been run early.
    Router routers[2];
};

KERNEL {
    SHARED_ARRAY(float, partials, PARTIALS);
    u32 warp = THREAD_ID / 32, lane = THREAD_ID % 32;
    // This is the router's input too, which was final when the router admitted this kernel.
    if (HELPED) convert_row(a.source, a.norm, a.input, partials, THREAD_ID);
    if (warp < 2 && a.routers[warp].bias != nullptr) prefetch((Bytes)a.routers[warp].bias, 4 * EXPERTS, lane);
    await_inputs();
    admit_next();
    if (warp < 2 && a.routers[warp].logits != nullptr) {
        Pick pick = route_token(a.routers[warp], 0, lane);
        if (warp == 0) store_pick(a.picks, pick, lane);
    }
    block_barrier();
    if (THREAD_ID == 0) publish_to_host(), *a.asked = (u32)a.number;
}
