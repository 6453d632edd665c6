// Scores and picks for a batch. A block is one warp, and takes one token for one of two routers.

struct Arguments {
    Router routers[2];
};

KERNEL {
    await_inputs();
    admit_next();
    route_token(a.routers[BLOCK_ID.y], BLOCK_ID.x, THREAD_ID);
}
