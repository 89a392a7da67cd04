// Runs `produce` over one tile of the output; see map.cl.
//
// A RAGGED tile first sets one bit for each row that starts a sequence. A row's sequence is then
// that of the nearest set bit at or above it, which takes a few instructions at any length.

#define MAP_BATCH (VECTOR_BYTES < 8 ? 8 : 4)
#define MASKS ((MOST_ROWS + 31) / 32)

#if RAGGED
typedef struct {
    u32 starts[MASKS];       // a bit for each row
    int carried[MASKS];      // for each mask, where the sequence of its first row starts
    u16 numbers[MOST_ROWS];  // at such rows, the sequence's number from the tile's first
} Index;

INLINE void index_tile(LOCAL Index* index, GLOBAL const i64* offsets, int sequences, i64 row,
                       int rows) {
    for (int base = ITEM; base < sequences; base += 4 * WG) {
        i64 begins[4], ends[4];
        UNROLL for (int k = 0; k < 4; k++) {
            int number = MIN(base + k * WG, sequences - 1);
            begins[k] = offsets[number];
            ends[k] = offsets[number + 1];
        }
        UNROLL for (int k = 0; k < 4; k++) {
            int low = (int)MAX(begins[k] - row, 0), high = (int)MIN(ends[k] - row, rows);
            if (base + k * WG >= sequences || low >= high) continue;
            ATOMIC_OR(&index->starts[low / 32], 1u << low % 32);
            index->numbers[low] = (u16)(base + k * WG);
            for (int mask = (low + 31) / 32; mask * 32 < high; mask++) index->carried[mask] = low;
        }
    }
}
#endif

typedef struct {
    i64 row, column;
    int count, columns;
    u32 inverse;  // of `columns`, times 2**31
#if RAGGED
    i64 first, earlier;
    LOCAL const Index* index;
    bool single;
#endif
} Frame;

INLINE Cursor cursor_of(Frame frame, int i) {
    Cursor at;
    int down = NARROW ? i : (int)((u64)(u32)i * frame.inverse >> 31);
    at.row = frame.row + down;
    at.column = NARROW ? 0 : frame.column + (i - down * frame.columns);
#if RAGGED
    int start = 0, number = 0;
    if (!frame.single) {
        u32 bits = frame.index->starts[down >> 5] << (31 - (down & 31));
        start = bits ? down - (int)LEADING_ZEROS(bits) : frame.index->carried[down >> 5];
        number = frame.index->numbers[start];
    }
    at.sequence = frame.first + number;
    at.position = down - start + (start ? 0 : frame.earlier);
#endif
    return at;
}

INLINE void write_batch(GLOBAL Unit* out, Inputs in, Frame frame, int base, bool whole) {
    Cursor cursors[MAP_BATCH];
    Unit units[MAP_BATCH];
    UNROLL for (int k = 0; k < MAP_BATCH; k++) {
        // Past the end, repeat the first unit: a load without a branch can be issued early.
        cursors[k] = cursor_of(frame, whole || base + k * WG < frame.count ? base + k * WG : base);
    }
    UNROLL for (int k = 0; k < MAP_BATCH; k++) units[k] = produce(in, cursors[k]);
    UNROLL for (int k = 0; k < MAP_BATCH; k++) {
        if (whole || base + k * WG < frame.count) out[base + k * WG] = units[k];
    }
#ifdef VERIFY
    UNROLL for (int k = 0; k < MAP_BATCH; k++) VERIFY(in, cursors[k]);
#endif
}

// `out` may be an input's memory: each unit is read before it is written, by the same work-item.
KERNEL map_tiles(ALIASED(a), ALIASED(b), IN(c), IN(offsets), IN(plan), OUT(status), ALIASED(out),
                 i64 rows, i64 width, i64 sequences, i64 tiles, i64 tile_rows, i64 slices,
                 i64 tile_columns, i64 inverse, i64 p, i64 q, i64 r) {
    READS(u8, a);
    READS(u8, b);
    READS(u8, c);
    READS(i64, offsets);
    WRITES(i64, status);
    GLOBAL Unit* out = AT(Unit, out);
    Inputs in = {a, b, c, offsets, status, width, p, q, r};

    i64 tile = (u32)GROUP / (u32)slices;
    i64 row = tile * tile_rows, column = (u32)GROUP % (u32)slices * tile_columns;
    int height = (int)MIN(rows - row, tile_rows);
    int count = height * (int)MIN(width - column, tile_columns);
    out += row * width + column;

#if RAGGED
    READS(Cut, plan);
    const bool searches = SEARCHES;  // known here, so large calls carry none of its code
    SHARED Index index;
    Cut above = CUT_AT(tile, tile_rows);
    i64 stop = CUT_AT(tile + 1, tile_rows).first;
    i64 first = above.first - (above.end > row);
    i64 earlier = above.end > row ? row - above.begin : 0;  // rows of `first` above the tile
    bool single = stop - first == 1, sparse = stop - first > 2 * MOST_ROWS;
#ifdef GUESSED  // `rows`, which may be wrong
    if (offsets[sequences] != rows) single = true, sparse = false, count = 0;
#endif
#ifdef PER_SEQUENCE  // what `produce` will look up, which can be on its way meanwhile
    for (i64 s = first + 4 * ITEM; !sparse && s < stop; s += 4 * WG) PREFETCH(PER_SEQUENCE(in) + s);
#endif
    for (int mask = ITEM; mask < MASKS; mask += WG) index.starts[mask] = 0;
    BARRIER;
    if (!single && !sparse) index_tile(&index, offsets + first, (int)(stop - first), row, height);
    BARRIER;
    // Among very many empty sequences, it is quicker to search for each row's.
    for (int i = ITEM; sparse && i < count; i += WG) {
        Cursor at;
        at.row = row + i / (int)tile_columns;
        at.column = column + i % (int)tile_columns;
        at.sequence = first_from(offsets, first, stop, at.row + 1) - 1;
        at.position = at.row - offsets[at.sequence];
        out[i] = produce(in, at);
    }
    if (sparse) return;
#endif

    Frame frame = {row, column, count, (int)tile_columns, (u32)inverse};
#if RAGGED
    frame.first = first;
    frame.earlier = earlier;
    frame.index = &index;
    frame.single = single;
#endif
    if (NARROW) in.width = 1;
    int base = ITEM;
#if NARROW && RAGGED  // few bytes for the work, so that checks of bounds would show
    for (; base + (MAP_BATCH - 1) * WG < count; base += MAP_BATCH * WG) {
        write_batch(out, in, frame, base, true);
    }
#endif
    for (; base < count; base += MAP_BATCH * WG) write_batch(out, in, frame, base, false);
}
