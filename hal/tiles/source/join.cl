// Joins the pieces of the sequences that cross tiles, in a fixed order.
//
// A work-item takes one column of the sequence that leaves one tile. It joins a few pieces by
// itself; for more, its whole group helps. Pooling writes the result. Softmax prepares the total
// and keeps it in the TAIL of the sequence's first tile.

#define ALONE 32
#define LANES (WG / JOIN_COLUMNS)
#define JOIN_BATCH (sizeof(States) > 16 ? 4 : sizeof(States) > 8 ? 8 : 16)

INLINE States join_heads(GLOBAL const States* partial, i64 width, i64 column, i64 tile, i64 last,
                         int step) {
    States states = no_states();
    if (tile == last) return PARTIAL(tile, HEAD, column);
    for (; tile <= last; tile += JOIN_BATCH * step) {
        States batch[JOIN_BATCH];
        UNROLL for (int k = 0; k < JOIN_BATCH; k++) {
            batch[k] = PARTIAL(MIN(tile + k * step, last), HEAD, column);
        }
        UNROLL for (int k = 0; k < JOIN_BATCH; k++) {
            if (tile + k * step <= last) states = merge_states(states, batch[k]);
        }
    }
    return states;
}

KERNEL join_tiles(IN(plan), OUT(partial), OUT(index), OUT(out), i64 width, i64 tiles, i64 slices,
                  i64 reach, i64 pad, i64 correction) {
    READS(Cut, plan);
    WRITES(States, partial);
    SHARED States shares[WG];
    SHARED int long_lanes[LANES];
    SHARED u32 long_count;

    int lane = ITEM / JOIN_COLUMNS;
    i64 first_tile = (i64)((u32)GROUP / (u32)slices) * LANES, tile = first_tile + lane;
    i64 column = (i64)((u32)GROUP % (u32)slices) * JOIN_COLUMNS + ITEM % JOIN_COLUMNS;
    if (ITEM == 0) long_count = 0;
    Cut cut = plan[MIN(tile + 1, tiles)];
    bool leaves = cut.end > (tile + 1) * ROWS && cut.begin >= tile * ROWS;
    leaves &= cut.end - cut.begin > reach;  // or else that tile's group has done it
    bool alone = (cut.end - 1) / ROWS - tile <= ALONE;
    States states = no_states();
    if (leaves && column < width) {
        states = PARTIAL(tile, TAIL, column);
        if (alone) {
            i64 last = (cut.end - 1) / ROWS;
            states = merge_states(states, join_heads(partial, width, column, tile + 1, last, 1));
        }
    }
    BARRIER;
    if (leaves && !alone && ITEM % JOIN_COLUMNS == 0) long_lanes[ATOMIC_NEXT(&long_count)] = lane;
    BARRIER;

    int count = long_count;
    for (int k = 0; k < count; k++) {
        int owner = long_lanes[k];
        i64 next = first_tile + owner + 1, last = (plan[next].end - 1) / ROWS;
        shares[ITEM] = join_heads(partial, width, MIN(column, width - 1), next + lane, last, LANES);
        BARRIER;
        for (int half_ = WG / 2; half_ >= JOIN_COLUMNS; half_ /= 2) {
            if (ITEM < half_) shares[ITEM] = merge_states(shares[ITEM], shares[ITEM + half_]);
            BARRIER;
        }
        if (lane == owner) states = merge_states(states, shares[ITEM % JOIN_COLUMNS]);
        BARRIER;
    }

    if (leaves && column < width) {
#ifdef RESULT
        WRITES(i64, index);
        WRITES(RESULT, out);
        Options options = {pad, correction};
        emit(out, index, (cut.first - 1) * width + column, states, cut.end - cut.begin, options);
#else
        EACH(v) states.e[v] = prepare(states.e[v]);
        PARTIAL(tile, TAIL, column) = states;
#endif
    }
}
