// Stores a batch's keys and values. A block is two warps, and takes one KV head of one token.

KERNEL {
    await_inputs();
    admit_next();
    Token token = token_at(a, BLOCK_ID.x);
    DEVICE u8* to = paged_head(a, token, BLOCK_ID.y, token.position);
    if (THREAD_ID < 32) {
        store_key(a, token, BLOCK_ID.y, to, THREAD_ID);
    } else {
        store_value(a, token, BLOCK_ID.y, to, THREAD_ID - 32);
    }
}
