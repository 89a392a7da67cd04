// A scan of each sequence. Before this file stands the mode, from rendering.py:
//
//   State, Result   what it keeps of one column, and what it gives for a row
//   start, step_on  the state before any row, and after one more
//   advance         `step_on` for a state that reaches back to its sequence's first row
//   merge           the state of two runs of rows, in their order
//   finish          the Result of a state
//
// A group walks a stripe of tiles, in one slice of COLUMNS columns. Without `finishes` it only
// leaves the state of the sequence that goes on after the stripe. With it, the group first merges
// those states of the stripes before. So a sequence of any length is shared among all groups, and
// none waits for another. With `reverse`, tiles and their rows are numbered from the end.

#define LANES (WG / COLUMNS)  // each has RUN rows, an odd number, which spreads them over the banks
#define ROWS (LANES * RUN)
#define LINES (LANES / LINE)
#define MIRRORED(i, count) (reverse ? (count) - 1 - (i) : (i))
#define CUT(edge) cut_at(plan, edge, tiles, sequences, rows)

#if VARIES
#define FACTOR(cell) factors[cell]
#else
#define FACTOR(cell) constant_factor
#endif

// The tile in which the sequence began that runs into tile `turn`, or else `turn`.
INLINE i64 origin(GLOBAL const Cut* plan, i64 turn, i64 tiles, i64 reverse) {
    if (turn == 0 || turn >= tiles) return turn;
    i64 edge = reverse ? tiles - turn : turn;
    i64 begin = plan[edge].begin, end = plan[edge].end;
    return end > edge * ROWS ? MIRRORED((reverse ? end - 1 : begin) / ROWS, tiles) : turn;
}

KERNEL scan_tiles(IN(x), IN(a), IN(initial), IN(offsets), IN(plan), OUT(totals), OUT(index),
                  OUT(out), i64 rows, i64 width, i64 sequences, i64 tiles, i64 stripe_tiles,
                  i64 slices, i64 reverse, i64 exclusive, i64 factor_bits, i64 finishes) {
    READS(T, x);
    READS(i64, offsets);
    READS(Cut, plan);
    WRITES(State, totals);
    WRITES(OUTPUT, out);
    FROM_BITS(ACC, constant_factor, factor_bits)
    SHARED ACC cells[WG * RUN];
#if VARIES
    SHARED ACC factors[WG * RUN];
#endif
    // For each lane, a bit for each row that begins a sequence. Each work-item has a word to clear,
    // as PoCL 3.0 drops that store if only some of them make it.
    SHARED u32 heads[WG];
    SHARED State states[WG], lines[LINES * COLUMNS], carries[COLUMNS];
    SHARED u8 fresh[WG], fresh_lines[LINES * COLUMNS];  // whether a sequence began in that state

    if (EXACT_WIDTH) width = COLUMNS, slices = 1;  // which frees the registers of the addresses
    int lane = ITEM / COLUMNS, side = ITEM % COLUMNS;
    i64 stripe = GROUP / slices, column = GROUP % slices * COLUMNS + side;
    bool inside = column < width;
    i64 first = stripe * stripe_tiles, stop = MIN(first + stripe_tiles, tiles), earliest = stripe;
    if (finishes) {
        earliest = origin(plan, first, tiles, reverse) / stripe_tiles;
    } else {
        first = MAX(first, origin(plan, stop, tiles, reverse));
    }
    i64 share = (stripe - earliest + LANES - 1) / LANES;
    State carry = start(0);
    heads[ITEM] = 0;
    BARRIER;

    // The turn before the first merges the other stripes' states.
    for (i64 turn = first - (share > 0); turn < stop; turn++) {
        bool has_rows = turn >= first;
        i64 tile = MIRRORED(MAX(turn, first), tiles), top = tile * ROWS;
        i64 low = MAX(CUT(tile).first - 1, 0), high = CUT(tile + 1).first;
        int height = has_rows && inside ? (int)MIN(rows - top, ROWS) : 0;
        i64 at = (top + lane) * width + column;
        int cell = MIRRORED(lane, ROWS) * COLUMNS + side, pace = reverse ? -WG : WG;
        UNROLL for (int k = 0; k < RUN; k++) {
            bool there = k * LANES + lane < height;
            cells[cell + k * pace] = there ? widen(x[at + k * LANES * width]) : 0;
#if VARIES
            factors[cell + k * pace] = there ? widen(AT(const T, a)[at + k * LANES * width]) : 0;
#endif
        }
#if EXACT_WIDTH && !VARIES  // a tile is one range, and the next can be on its way meanwhile
        i64 ahead = (top + (reverse ? -ROWS : ROWS)) * COLUMNS + ITEM * 32;
        if (turn + 1 < stop && ITEM * 32 < WG * RUN && (u64)ahead < (u64)(rows * COLUMNS)) {
            PREFETCH(x + ahead);
        }
#endif
        for (i64 s = low + ITEM; has_rows && s < high; s += WG) {
            i64 begin = offsets[s], end = offsets[s + 1], head = (reverse ? end - 1 : begin) - top;
            if (begin < end && (u64)head < ROWS) {
                u32 place = MIRRORED((u32)head, ROWS);
                ATOMIC_OR(&heads[place / RUN], 1u << place % RUN);
            }
        }
        BARRIER;

// Before row j of this work-item: where it is, and the state if it begins a sequence.
#define ENTER(state, j)                                                              \
    int own = (lane * RUN + j) * COLUMNS + side;                                     \
    i64 row = top + MIRRORED(lane * RUN + j, ROWS);                                  \
    if (mine >> j & 1) state = start(0);                                             \
    if (RESUMES && inside && mine >> j & 1) {                                        \
        i64 sequence = first_from(offsets, low, high, row + 1) - 1;                  \
        state = start(widen(AT(const T, initial)[sequence * width + column]));       \
    }

        u32 mine = heads[lane];
        State total = start(0);
        if (has_rows) {
            State through = total;  // if no sequence begins here
            UNROLL for (int j = 0; j < RUN; j++) {
                ENTER(total, j)
                total = advance(total, cells[own], FACTOR(own), row);
                through = step_on(through, cells[own], FACTOR(own), row);
            }
            if (ADVANCES && !mine) total = through;
        } else if (inside) {
            i64 from = earliest + lane * share, to = MIN(from + share, stripe);
            for (i64 i = from; i < to; i++) total = merge(total, totals[i * width + column]);
        }
        states[ITEM] = total;
        fresh[ITEM] = mine != 0;
        if (lane == LANES - 1) carries[side] = carry;
        BARRIER;

        heads[ITEM] = 0;
        if (lane < LINES) {  // each state becomes that of the lanes before it in its line
            State line = start(0);
            bool began = false;
            for (int j = 0; j < LINE; j++) {
                int other = (lane * LINE + j) * COLUMNS + side;
                State next = states[other];
                bool begins = fresh[other];
                states[other] = line;
                fresh[other] = began;
                line = merge(line, next);
                if (begins) line = next;
                began |= begins;
            }
            lines[ITEM] = line;
            fresh_lines[ITEM] = began;
        }
        BARRIER;

        State state = states[ITEM];
        bool whole = fresh[ITEM];
        for (int line = lane / LINE - 1; line >= 0 && !whole; line--) {
            state = merge(lines[line * COLUMNS + side], state);
            whole = fresh_lines[line * COLUMNS + side];
        }
        if (!whole) state = merge(carries[side], state);
        carry = total;
        if (lane == LANES - 1 && !mine) carry = merge(state, total);
        if (has_rows && finishes) {
            UNROLL for (int j = 0; j < RUN; j++) {
                ENTER(state, j)
                State shown = state;
                state = advance(state, cells[own], FACTOR(own), row);
                if (!exclusive) shown = state;
                Result result = finish(shown, cells[own]);
                cells[own] = result.s0;
#if INDEXED
                if (inside && row < rows) AT(i64, index)[row * width + column] = result.s1;
#endif
            }
        }
        BARRIER;

        UNROLL for (int k = 0; k < RUN; k++) {
            if (finishes && k * LANES + lane < height) {
                out[at + k * LANES * width] = narrow(cells[cell + k * pace]);
            }
        }
    }
    if (!finishes && inside && lane == LANES - 1) totals[stripe * width + column] = carry;
}
