// Rotates and stores an indexer's pooled key, for each token that ends a block. A page has a row of floats for each.

KERNEL {
    await_inputs();
    admit_next();
    Token token = token_at(a, BLOCK_ID.x);
    if ((token.position + 1) % SELECTED_BLOCK != 0) return;
    Head head = open_query(a, token.row, 0, 0, 1);
    DEVICE float* keys = (DEVICE float*)paged_head(a, token, 0, token.position);
    for (u32 i = THREAD_ID; i < HEAD_SIZE; i += THREADS) {
        keys[token.position % PAGE / SELECTED_BLOCK * HEAD_SIZE + i] = rotated(head, i);
    }
}
