// Pools the sequences that lie inside one tile, and leaves the states of those that its edges cut.
//
// A tile that holds very many (empty) sequences shares them out: it takes the first QUOTA or more,
// and the extra groups behind the tiles, one for every QUOTA sequences, take the rest.

KERNEL pool_tiles(IN(x), IN(ids), IN(factors), IN(offsets), IN(plan), OUT(status), OUT(partial),
                  OUT(index), OUT(out), i64 rows, i64 width, i64 sequences, i64 tiles, i64 slices,
                  i64 id_limit, i64 pad_bits) {
    READS(T, x);
    READS(ID, ids);
    READS(T, factors);
    READS(i64, offsets);
    READS(Cut, plan);
    WRITES(i64, status);
    WRITES(States, partial);
    WRITES(i64, index);
    WRITES(RESULT, out);
    FROM_BITS(RESULT, pad, pad_bits)
    SHARED Word16 words[TILE_WORDS];
    SHARED States tree[TREE];
    LOCAL const CellWord* cells = (LOCAL const CellWord*)words;

    i64 tile = (u32)GROUP / (u32)slices, slice = (u32)GROUP % (u32)slices;
    bool extra = tile >= tiles, idle = false;
    i64 from = (tile - tiles + 1) * QUOTA;
    if (extra) {
        tile = MIN(offsets[from] / ROWS, tiles - 1);
        idle = from < cut_at(plan, tile, tiles, sequences, rows).first + QUOTA;
    }
    Window w = window_of(tile, slice, rows, width);
    if (idle) w.rows = 0;
    Cut above = cut_at(plan, tile, tiles, sequences, rows);
    i64 stop = cut_at(plan, tile + 1, tiles, sequences, rows).first;
    Source source = {x, factors, ids, status, id_limit};
    stage(words, source, w);

    stop = MIN(stop, extra ? from + QUOTA : (above.first + 2 * QUOTA - 1) / QUOTA * QUOTA);
    if (!extra) from = above.first - (above.end > w.row);
    int column = ITEM % COLUMNS;
    if (idle || ITEM >= TEAMS * COLUMNS || column >= w.columns) stop = 0;
    i64 sequence = from + ITEM / COLUMNS;
    Range next = range_of(offsets, sequence, stop);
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
        } else {
            emit(out, index, sequence * width + w.column + column, states, high - low, pad);
        }
    }
}
