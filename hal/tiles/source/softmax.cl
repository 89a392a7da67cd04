// Softmax of the sequences inside one tile, which are read and written once. One that leaves the
// tile, and has at most `reach` rows, follows. Longer ones leave their states for join_tiles and
// softmax_edges.

// Without vectors, reading each element three times would take longer than memory does.
INLINE void softmax_in_registers(LOCAL T* column, int count) {
    ACC values[FAN];
    UNROLL for (int j = 0; j < FAN; j++) {
        values[j] = -INFINITE;
        if (j < count) values[j] = widen(column[j * COLUMNS]);
    }
    ACC inverse = prepare(fold_registers(values, 0, 0)).SUM;
    UNROLL for (int j = 0; j < FAN; j++) {
        if (j < count) column[j * COLUMNS] = narrow(values[j] * inverse);
    }
}

KERNEL softmax_tiles(IN(x), IN(offsets), IN(plan), OUT(found), OUT(partial), OUT(out), i64 rows,
                     i64 width, i64 sequences, i64 tiles, i64 slices, i64 reach, i64 searches) {
    READS(T, x);
    READS(i64, offsets);
    READS(Cut, plan);
    WRITES(Cut, found);
    WRITES(States, partial);
    WRITES(CellWord, out);
    SHARED Word16 words[TILE_WORDS];
    SHARED States tree[SHARES];
    SHARED States long_states[SLOTS * COLUMNS];
    SHARED LongRanges longs;
    LOCAL CellWord* cells = (LOCAL CellWord*)words;

    i64 tile = (u32)GROUP / (u32)slices;
    Window w = window_of(tile, (u32)GROUP % (u32)slices, rows, width);
    Cut above = CUT_AT(tile, ROWS), below = CUT_AT(tile + 1, ROWS);
    if (searches && reach < rows && w.column + ITEM == 0) {
        leave_cuts(found, tile, tiles, above, below);
    }
    bool leaves = below.begin >= w.row && below.end > w.row + w.rows;
    bool owns = leaves && below.end - below.begin <= reach;
    i64 sequence = above.first - (above.end > w.row) + ITEM / COLUMNS;
    // Rows that are read later, or by another group, are left out. A flat tile must stay whole.
    int taken = above.end - above.begin <= reach ? (int)MIN(above.end - w.row, w.rows) : 0;
    if (!FLAT || taken == w.rows) {
        w.rows = (owns ? (int)(below.begin - w.row) : w.rows) - taken;
        w.row += taken;
    }
    Source source = {x, 0, 0, 0, 0};
    stage(words, source, w);
    if (ITEM == 0) longs.count = 0;

    int team = ITEM / COLUMNS, column = ITEM % COLUMNS;
    bool works = ITEM < TEAMS * COLUMNS && column < w.columns;
    i64 stop = works ? below.first : 0;
    Range next = range_of(offsets, sequence, stop), inside = inside_of(above, below, w);
    STAGED;

    for (; sequence < stop; sequence += TEAMS) {
        Range range = next;
        next = range_of(offsets, sequence + TEAMS, stop);
        int low = (int)MAX(range.begin - w.row, 0), high = (int)MIN(range.end - w.row, w.rows);
        int side = side_of(range, w);
        if (high <= low) continue;  // `fold` would read a row that another team is writing
        if (side != WHOLE && range.end - range.begin <= reach) continue;
        if (high - low > SHORT) {
            if (column == 0) note_long(&longs, sequence, low, high, side);
            continue;
        }
#if V == 1 && !LOGARITHM
        if (side == WHOLE && high - low <= FAN) {
            softmax_in_registers((LOCAL T*)cells + low * COLUMNS + column, high - low);
            continue;
        }
#endif
        States states = fold(cells, w, column, low, high - low, 1, 0, -1);
        if (side != WHOLE) {
            PARTIAL(tile, side, w.column + column) = states;
            continue;
        }
        EACH(v) states.e[v] = prepare(states.e[v]);
        UNROLL_SOME for (int i = low * COLUMNS + column; i < high * COLUMNS; i += COLUMNS) {
            cells[i] = normalise(cells[i], states);
        }
    }
    BARRIER;

    // Totals that cover finished rows are wrong, and no long range uses them.
    int count = longs.count;
    total_lower(tree, cells, w, count ? w.rows : 0);
    BARRIER;
    total_upper((LOCAL State*)tree, count ? w.rows : 0);
    BARRIER;
    for (int i = ITEM; i < count * SCALARS; i += WG) {
        int k = i / SCALARS, scalar = i % SCALARS;
        if (scalar >= w.columns * V) continue;
        State state = reduce_long((LOCAL const T*)words + scalar, (LOCAL const State*)tree + scalar,
                                  w.row, longs.low[k], longs.high[k]);
        if (longs.side[k] == WHOLE) {
            ((LOCAL State*)long_states)[i] = prepare(state);
        } else {
            ((GLOBAL State*)&PARTIAL(tile, longs.side[k], w.column))[scalar] = state;
        }
    }
    BARRIER;
    for (int k = 0; k < (works ? count : 0); k++) {
        if (longs.side[k] != WHOLE) continue;
        States states = long_states[k * COLUMNS + column];
        int end = longs.high[k] * COLUMNS;
        UNROLL_SOME for (int i = longs.low[k] * COLUMNS + ITEM; i < end; i += TEAMS * COLUMNS) {
            cells[i] = normalise(cells[i], states);
        }
    }
    BARRIER;

    int low = (int)inside.begin, high = (int)inside.end;
#if FLAT
    // Whole words, and then the cells before and behind them.
    const int each = 16 / CELL_BYTES;
    int first = (low * COLUMNS + each - 1) / each, last = MAX(high * COLUMNS / each, first);
    GLOBAL CellWord* flat = out + w.row * COLUMNS;
    for (int i = first + ITEM; i < last; i += WG) ((GLOBAL Word16*)flat)[i] = words[i];
    for (int k = ITEM; k < 2 * each; k += WG) {
        int i = k < each ? (first - 1) * each + k : (last - 1) * each + k;
        if (low * COLUMNS <= i && i < high * COLUMNS) flat[i] = cells[i];
    }
#else
    GLOBAL CellWord* to = out + (w.row + low + team) * width + w.column + column;
    UNROLL_SOME for (int i = low + team; works && i < high; i += TEAMS, to += TEAMS * width) {
        *to = cells[i * COLUMNS + column];
    }
#endif

    // Backwards, as the tile has the last rows, and the cache those before them.
    i64 end = owns ? below.end : below.begin;
    States whole = reduce_across(cells, tree, source, w, below.begin, end);
    EACH(v) whole.e[v] = prepare(whole.e[v]);
    for (i64 bottom = end; bottom > below.begin; bottom -= ROWS) {
        w.row = MAX(bottom - ROWS, below.begin);
        w.rows = (int)(bottom - w.row);
        BARRIER;
        if (bottom < end) stage_cells(cells, source, w);
        STAGED;
        GLOBAL CellWord* own = out + (w.row + team) * width + w.column + column;
        UNROLL_SOME for (int i = team; works && i < w.rows; i += TEAMS, own += TEAMS * width) {
            *own = normalise(cells[i * COLUMNS + column], whole);
        }
    }
}
