// Softmax of the sequences inside one tile, which are read and written once. Those that the
// tile's edges cut leave their states for join_tiles and softmax_edges.

#define SLOTS (ROWS / SHORT)  // two long sequences never start in the same SHORT rows

KERNEL softmax_tiles(IN(x), IN(offsets), IN(plan), OUT(partial), OUT(out), i64 rows, i64 width,
                     i64 sequences, i64 tiles, i64 slices) {
    READS(T, x);
    READS(i64, offsets);
    READS(Cut, plan);
    WRITES(States, partial);
    WRITES(CellWord, out);
    SHARED Word16 words[TILE_WORDS];
    SHARED States tree[TREE];
    SHARED States long_states[SLOTS * COLUMNS];
    SHARED int long_low[SLOTS], long_high[SLOTS];
    SHARED u32 long_count;
    LOCAL CellWord* cells = (LOCAL CellWord*)words;

    i64 tile = (u32)GROUP / (u32)slices;
    Window w = window_of(tile, (u32)GROUP % (u32)slices, rows, width);
    Cut above = cut_at(plan, tile, tiles, sequences, rows);
    Cut below = cut_at(plan, tile + 1, tiles, sequences, rows);
    Source source = {x, 0, 0, 0, 0};
    stage(words, source, w);
    if (ITEM == 0) long_count = 0;

    int column = ITEM % COLUMNS;
    bool works = ITEM < TEAMS * COLUMNS && column < w.columns;
    i64 sequence = above.first - (above.end > w.row) + ITEM / COLUMNS;
    i64 stop = works ? below.first : 0;
    Range next = range_of(offsets, sequence, stop), inside = inside_of(above, below, w);
    BARRIER;
    total_lower(tree, cells, w);
    BARRIER;
    total_upper(tree, w);
    BARRIER;

    for (; sequence < stop; sequence += TEAMS) {
        Range range = next;
        next = range_of(offsets, sequence + TEAMS, stop);
        int low = (int)MAX(range.begin - w.row, 0), high = (int)MIN(range.end - w.row, w.rows);
        States states = reduce_rows(cells, tree, w, column, low, high);
        if (range.begin < w.row || range.end > w.row + w.rows) {
            PARTIAL(tile, range.begin < w.row ? HEAD : TAIL, w.column + column) = states;
        } else if (high - low <= SHORT) {
            states = prepare(states);
            for (int i = low * COLUMNS + column; i < high * COLUMNS; i += COLUMNS) {
                cells[i] = normalise(cells[i], states);
            }
        } else {
            long_states[low / SHORT * COLUMNS + column] = prepare(states);
            if (column == 0) {
                u32 k = ATOMIC_NEXT(&long_count);
                long_low[k] = low;
                long_high[k] = high;
            }
        }
    }
    BARRIER;

    int count = works ? long_count : 0;
    for (int k = 0; k < count; k++) {
        int low = long_low[k], high = long_high[k];
        States states = long_states[low / SHORT * COLUMNS + column];
        for (int i = low * COLUMNS + ITEM; i < high * COLUMNS; i += TEAMS * COLUMNS) {
            cells[i] = normalise(cells[i], states);
        }
    }
    BARRIER;

    int low = (int)inside.begin * COLUMNS, high = (int)inside.end * COLUMNS;
#if FLAT
    // The words at both ends may hold cut rows too. softmax_edges overwrites those.
    if (w.rows == ROWS) {
        GLOBAL Word16* flat = (GLOBAL Word16*)(out + w.row * COLUMNS);
        int end = low < high ? (high * CELL_BYTES + 15) / 16 : 0;
        for (int i = low * CELL_BYTES / 16 + ITEM; i < end; i += WG) flat[i] = words[i];
        high = 0;
    }
#endif
    for (int i = low + ITEM; i < high; i += WG) {
        if (i % COLUMNS < w.columns) {
            out[(w.row + i / COLUMNS) * width + w.column + i % COLUMNS] = cells[i];
        }
    }
}
