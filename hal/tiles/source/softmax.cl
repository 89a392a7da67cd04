// Softmax of the sequences inside one tile, which are read and written once. Those that its edges
// cut leave their states, unless one group takes all of such a sequence; see softmax_tiles.cl.

typedef struct {
    Source source;
    GLOBAL const i64* offsets;
    GLOBAL States* partial;
    GLOBAL CellWord* out;
    i64 reach;
} Batch;

typedef struct {
    LOCAL Word16* words;
    LOCAL States *tree, *long_states;
    LOCAL LongRanges* longs;
} Room;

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

// `w` has the rows to fetch, and `top` is the tile's first.
INLINE void softmax_inside(Batch batch, Room room, Window w, i64 top, Cut above, Cut below) {
    GLOBAL const i64* offsets = batch.offsets;
    GLOBAL States* partial = batch.partial;
    GLOBAL CellWord* out = batch.out;
    LOCAL Word16* words = room.words;
    LOCAL CellWord* cells = (LOCAL CellWord*)words;
    LOCAL States *tree = room.tree, *long_states = room.long_states;
    LOCAL LongRanges* longs = room.longs;
    stage(words, batch.source, w);
    if (ITEM == 0) longs->count = longs->tall = 0;

    int team = ITEM / COLUMNS, column = ITEM % COLUMNS;
    bool works = ITEM < TEAMS * COLUMNS && column < w.columns;
    i64 tile = (u64)top / ROWS, width = w.width;
    i64 sequence = above.first - (above.end > top) + team, stop = works ? below.first : 0;
    Range next = range_of(offsets, sequence, stop), inside = inside_of(above, below, w);
    STAGED;

    for (; sequence < stop; sequence += TEAMS) {
        Range range = next;
        next = range_of(offsets, sequence + TEAMS, stop);
        int low = (int)MAX(range.begin - w.row, 0), high = (int)MIN(range.end - w.row, w.rows);
        int side = side_of(range, w);
        if (high <= low) continue;  // `fold` would read a row that another team is writing
        if (!HOLDS && side != WHOLE && range.end - range.begin <= batch.reach) continue;
        if (high - low > SHORT) {
            if (column == 0) note_long(longs, sequence, low, high, side);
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
    int count = longs->count;
    total_lower(tree, cells, w, count ? w.rows : 0);
    BARRIER;
    total_upper((LOCAL State*)tree, longs->tall ? w.rows : 0);
    BARRIER;
    for (int i = ITEM; i < count * SCALARS; i += WG) {
        int k = i / SCALARS, scalar = i % SCALARS;
        if (scalar >= w.columns * V) continue;
        State state = reduce_long((LOCAL const T*)words + scalar, (LOCAL const State*)tree + scalar,
                                  w.row, longs->low[k], longs->high[k]);
        if (longs->side[k] == WHOLE) {
            ((LOCAL State*)long_states)[i] = prepare(state);
        } else {
            ((GLOBAL State*)&PARTIAL(tile, longs->side[k], w.column))[scalar] = state;
        }
    }
    BARRIER;
    // Each of many ranges is too short for all the teams.
    int gangs = TEAMS % 128 == 0 && count > 8 ? TEAMS / 32 : 1, gang = TEAMS / gangs * COLUMNS;
    for (int k = ITEM / gang; k < (works ? count : 0); k += gangs) {
        if (longs->side[k] != WHOLE) continue;
        States states = long_states[k * COLUMNS + column];
        int end = longs->high[k] * COLUMNS;
        UNROLL_SOME for (int i = longs->low[k] * COLUMNS + ITEM % gang; i < end; i += gang) {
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
}
