// A tile of ROWS rows by COLUMNS vectors in local memory, and reductions over ranges of its rows.
//
// A work-item reduces up to SHORT rows directly. If the tile has longer ranges, the group first
// builds two levels of totals, of FAN and of TALL rows each, from which one work-item reduces any
// range in a few dozen steps. Nothing depends on how many lanes run together.

#define DENSE 0     // the rows of x, times factors[r, head] if SCALED
#define GATHERED 1  // x[ids[r]], likewise; if SKIPS, zeros where that id is `skip`
#define PRODUCT 2   // the rows of x times those of factors
#define COMPUTED 3  // the values of a formula

#if SCALED
#define Staged ACC
#define unstage(x) (x)
#else
#define Staged T
#define unstage widen
#endif

typedef WORD(CELL_BYTES) CellWord;
typedef union {
    CellWord word;
    Staged e[V];
} Cell;

#define TEAMS (WG / COLUMNS)  // of work-items, each of which takes one row or sequence at a time
#define CELLS (ROWS * COLUMNS)
#define TILE_WORDS (CELLS * CELL_BYTES / 16)
#define LOWER (ROWS / FAN)
#define UPPER_FAN MIN(FAN, 16)
#define UPPER (LOWER / UPPER_FAN)
#define TALL (FAN * UPPER_FAN)
#define TREE ((LOWER + UPPER) * COLUMNS)
#define SCALARS (COLUMNS * V)
#define BATCH MAX(MIN(CELLS / WG, 8), 1)
#define WORD_BATCH MAX(MIN(TILE_WORDS / WG, 8), 1)

typedef struct {
    i64 row;     // the first
    i64 column;  // the first, in vectors
    i64 width;   // of a whole row, in vectors
    int rows, columns;
} Window;

INLINE Window window_of(i64 tile, i64 slice, i64 rows, i64 width) {
    Window w;
    w.row = tile * ROWS;
    w.column = slice * COLUMNS;
    w.width = width;
    w.rows = (int)MIN(rows - w.row, ROWS);
    w.columns = (int)MIN(width - w.column, COLUMNS);
    return w;
}

typedef struct {
    GLOBAL const T* x;
    GLOBAL const T* factors;
    GLOBAL const ID* ids;
    GLOBAL i64* status;
    i64 id_limit, skip;
#if SOURCE == COMPUTED
    Inputs in;
#endif
} Source;

// Where the dialect can copy straight to local memory, loads in flight take neither registers nor
// lines of the L1 cache, which is small beside so many tiles. Follow `stage` with STAGED.
#ifdef COPY_ASYNC
#define DIRECT (!SCALED && !SKIPS && CELL_BYTES == 16)
#define STAGED \
    COPIES_DONE; \
    BARRIER
#else
#define DIRECT 0
#define STAGED BARRIER
#endif

// Work-items fetch a batch before they store any of it, to keep many loads in flight.
#if SOURCE == COMPUTED
#define WHOLE_BATCHES (CELLS % (FORMULA_BATCH * WG) == 0)
INLINE void stage_cells(LOCAL CellWord* tile, Source from, Window w) {
    BadId bad = {0, 0};
#if LOOKUPS
    for (int i = ITEM; w.rows && i < ROWS; i += WG) {
        look_up(looking_at(from.in, i), &bad, w.row + MIN(i, w.rows - 1), w.column * V);
    }
    BARRIER;
#endif
    for (int base = ITEM; base < w.rows * COLUMNS; base += FORMULA_BATCH * WG) {
        Cell cells[FORMULA_BATCH];
        UNROLL for (int k = 0; k < FORMULA_BATCH; k++) {
            u32 i = base + k * WG, down = i / COLUMNS;
            compute(looking_at(from.in, WHOLE_BATCHES ? down : MIN(down, ROWS - 1)), &bad,
                    w.row + MIN(down, (u32)w.rows - 1),
                    (w.column + MIN((int)(i % COLUMNS), w.columns - 1)) * V, cells[k].e);
        }
        UNROLL for (int k = 0; k < FORMULA_BATCH; k++) {
            if (WHOLE_BATCHES || base + k * WG < CELLS) tile[base + k * WG] = cells[k].word;
        }
    }
    report_bad(from.status, bad);
}
#elif DIRECT && SOURCE == DENSE
INLINE void stage_cells(LOCAL CellWord* tile, Source from, Window w) {
    int team = (u32)ITEM / COLUMNS, column = MIN((int)((u32)ITEM % COLUMNS), w.columns - 1);
    int left = team < TEAMS ? w.rows - team : 0;
    i64 at = (w.row + team) * w.width + w.column + column;
    GLOBAL const Word16* own = (GLOBAL const Word16*)from.x + at;
    UNROLL for (int down = 0; down < ROWS; down += TEAMS) {
        if (down < left) COPY_ASYNC(tile + down * COLUMNS + ITEM, own);
        own += TEAMS * w.width;
    }
}
#else
INLINE void stage_cells(LOCAL CellWord* tile, Source from, Window w) {
    for (int base = ITEM; base < w.rows * COLUMNS; base += BATCH * WG) {
        i64 rows[BATCH];
        Cell cells[BATCH];
        UNROLL for (int k = 0; k < BATCH; k++) {
            rows[k] = w.row + MIN((base + k * WG) / COLUMNS, w.rows - 1);
#if SOURCE == GATHERED
            rows[k] = (i64)from.ids[rows[k]];
#endif
        }
        bool skipped[BATCH];
#if SOURCE == GATHERED
        UNROLL for (int k = 0; k < BATCH; k++) {
            skipped[k] = SKIPS && rows[k] == from.skip;
            if (skipped[k]) rows[k] = 0;
            if ((u64)rows[k] >= (u64)from.id_limit) {
                report_id(from.status, rows[k], from.id_limit);
                rows[k] = 0;
            }
        }
#endif
        UNROLL for (int k = 0; k < BATCH; k++) {
            int i = base + k * WG;
            i64 at = rows[k] * w.width + w.column + MIN(i % COLUMNS, w.columns - 1);
#if DIRECT
            if (i < CELLS) COPY_ASYNC(tile + i, (GLOBAL const Word16*)from.x + at);
        }
#else
            Vector x = load(from.x, at);
#if SOURCE == PRODUCT
            Vector factors = load(from.factors, at);
            EACH(v) cells[k].e[v] = widen(x.e[v]) * widen(factors.e[v]);
#elif SCALED
            i64 own = w.row + MIN(i / COLUMNS, w.rows - 1);
#if HEADS > 1
            own = own * HEADS + (u32)(w.column + MIN(i % COLUMNS, w.columns - 1)) / HEAD_WIDTH;
#endif
            ACC factor = WIDE_FACTORS ? ((GLOBAL const ACC*)from.factors)[own]
                                      : widen(from.factors[own]);
            EACH(v) cells[k].e[v] = widen(x.e[v]) * factor;
#else
            cells[k].word = x.word;
#endif
            if (SKIPS && skipped[k]) EACH(v) cells[k].e[v] = 0;
        }
        UNROLL for (int k = 0; k < BATCH; k++) {
            if (CELLS % (BATCH * WG) == 0 || base + k * WG < CELLS) {
                tile[base + k * WG] = cells[k].word;
            }
        }
#endif
    }
}
#endif

INLINE void stage(LOCAL Word16* tile, Source from, Window w) {
#if FLAT && SOURCE == COMPUTED
    BadId bad = {0, 0};  // a flat formula looks nothing up
    if (w.rows < ROWS) stage_cells((LOCAL CellWord*)tile, from, w);
    for (int base = ITEM; w.rows == ROWS && base < TILE_WORDS; base += FORMULA_BATCH * WG) {
        union {
            Word16 word;
            ACC e[16 / sizeof(ACC)];
        } batch[FORMULA_BATCH];
        UNROLL for (int k = 0; k < FORMULA_BATCH; k++) {
            i64 column = MIN(base + k * WG, TILE_WORDS - 1) * (16 / sizeof(ACC));
            compute_word(from.in, &bad, w.row, column, batch[k].e);
        }
        UNROLL for (int k = 0; k < FORMULA_BATCH; k++) {
            if (base + k * WG < TILE_WORDS) tile[base + k * WG] = batch[k].word;
        }
    }
#elif FLAT
    // The tile holds whole rows, so it is one aligned range, however narrow a row is.
    if (w.rows == ROWS) {
        GLOBAL const Word16* words = (GLOBAL const Word16*)(from.x + w.row * (COLUMNS * V));
#ifdef COPY_ASYNC
        UNROLL for (int i = ITEM; i < TILE_WORDS; i += WG) COPY_ASYNC(tile + i, words + i);
#else
        for (int base = ITEM; base < TILE_WORDS; base += WORD_BATCH * WG) {
            Word16 batch[WORD_BATCH];
            UNROLL for (int k = 0; k < WORD_BATCH; k++) {
                batch[k] = words[MIN(base + k * WG, TILE_WORDS - 1)];
            }
            UNROLL for (int k = 0; k < WORD_BATCH; k++) {
                if (base + k * WG < TILE_WORDS) tile[base + k * WG] = batch[k];
            }
        }
#endif
        return;
    }
    for (int i = ITEM; i < w.rows * COLUMNS; i += WG) {
        ((LOCAL CellWord*)tile)[i] = load(from.x, w.row * COLUMNS + i).word;
    }
#else
    stage_cells((LOCAL CellWord*)tile, from, w);
#endif
}

INLINE Cell cell_at(LOCAL const CellWord* tile, int row, int column) {
    Cell cell;
    cell.word = tile[row * COLUMNS + column];
    return cell;
}

// Reduces `count` rows from `first`, `step` apart, taking the j-th as (j + turn) & mask.
INLINE States fold(LOCAL const CellWord* tile, Window w, int column, int first, int count, int step,
                   int turn, int mask) {
    Block blocks[V];
    Cell head = cell_at(tile, MIN(first, ROWS - 1), column);
    EACH(v) blocks[v] = new_block(unstage(head.e[v]), count, w.row + first);
#if PTX >= 800 && FORMAT == BRAIN && V > 1 && defined(PEAK) && !SCALED
    // Softmax of 16-bit floats is bound by arithmetic, so find two maxima at a time.
    Vector tops, next;
    UNROLL for (int k = 0; k < V / 2; k++) tops.pairs[k] = 0xff80ff80u;  // -inf
    UNROLL_SOME for (int j = 0; j < count; j++) {
        next.word = tile[(first + ((j + turn) & mask) * step) * COLUMNS + column];
        UNROLL for (int k = 0; k < V / 2; k++) {
            asm("max.bf16x2 %0, %0, %1;" : "+r"(tops.pairs[k]) : "r"(next.pairs[k]));
        }
    }
    EACH(v) blocks[v].PEAK = widen(tops.e[v]);
    const int done = 1;
#else
    const int done = 0;
#endif
    EACH_LOOK(look, done) {
        EACH(v) begin_look(&blocks[v], look);
        UNROLL_SOME for (int j = 0; j < count; j++) {
            int position = ((j + turn) & mask) * step;
            Cell cell = cell_at(tile, first + position, column);
            EACH(v) look_at(&blocks[v], look, unstage(cell.e[v]), position);
        }
    }
    States states;
    EACH(v) states.e[v] = state_of(&blocks[v]);
    return states;
}

// The state of FAN values, which become their terms of the last look. The j-th is row j ^ turn.
INLINE State fold_registers(ACC* values, i64 row, int turn) {
    Block block = new_block(values[0], FAN, row);
    EACH_LOOK(look, 0) {
        begin_look(&block, look);
        UNROLL for (int j = 0; j < FAN; j++) {
            ACC term = look_at(&block, look, values[j], j ^ turn);
            if (look == LOOKS - 1) values[j] = term;
        }
    }
    return state_of(&block);
}

// The long ranges of a tile, in no particular order.
#define SLOTS (ROWS / SHORT)
typedef struct {
    i64 sequence[SLOTS];
    u16 low[SLOTS], high[SLOTS];
    u8 side[SLOTS];  // HEAD, TAIL or WHOLE
    u32 count, tall;  // whether any needs the upper totals
} LongRanges;

#define WHOLE 2

INLINE void note_long(LOCAL LongRanges* ranges, i64 sequence, int low, int high, int side) {
    u32 k = ATOMIC_NEXT(&ranges->count);
    ranges->sequence[k] = sequence;
    ranges->low[k] = (u16)low;
    ranges->high[k] = (u16)high;
    ranges->side[k] = (u8)side;
    if (UPPER > 1 && (low + TALL - 1) / TALL < high / TALL) ATOMIC_OR(&ranges->tall, 1u);
}

// Neighbouring work-items start at different rows of their blocks, or they would all hit one bank
// of local memory.
INLINE void total_lower(LOCAL States* tree, LOCAL const CellWord* tile, Window w, int rows) {
#if BY_ELEMENT
    // So would their stores of vectors of large states. An element's block also fits in registers,
    // for every look.
    for (int i = ITEM; i < rows / FAN * SCALARS; i += WG) {
        int first = i / SCALARS * FAN, turn = i / SCALARS % FAN;
        LOCAL const Staged* column = (LOCAL const Staged*)tile + first * SCALARS + i % SCALARS;
        ACC values[FAN];
        UNROLL for (int j = 0; j < FAN; j++) values[j] = unstage(column[(j ^ turn) * SCALARS]);
        ((LOCAL State*)tree)[i] = fold_registers(values, w.row + first, turn);
    }
#else
    for (int i = ITEM; i < rows / FAN * COLUMNS; i += WG) {
#if !SIMPLE && !SCALED && SCALARS == 1 && FAN * CELL_BYTES >= 16
        // A block of single elements is a few whole words, and every look needs it.
        union {
            Word16 words[FAN * CELL_BYTES / 16];
            T e[FAN];
        } block;
        const int count = FAN * CELL_BYTES / 16;
        int turn = i * MIN(count, 8) / 8 % count;
        UNROLL for (int k = 0; k < count; k++) {
            block.words[k] = ((LOCAL const Word16*)(tile + i * FAN))[k ^ turn];
        }
        ACC values[FAN];
        UNROLL for (int j = 0; j < FAN; j++) values[j] = widen(block.e[j]);
        tree[i].e[0] = fold_registers(values, w.row + i * FAN, turn * (16 / CELL_BYTES));
#else
        tree[i] = fold(tile, w, i % COLUMNS, i / COLUMNS * FAN, FAN, 1, i / COLUMNS, FAN - 1);
#endif
    }
#endif
}

// From here on few work-items are busy, so each takes one element of a row instead of a vector.
INLINE void total_upper(LOCAL State* tree, int rows) {
    for (int i = ITEM; i < rows / TALL * SCALARS; i += WG) {
        int block = i / SCALARS;
        State state = nothing();
        UNROLL for (int j = 0; j < UPPER_FAN; j++) {
            int below = block * UPPER_FAN + ((j + block) & (UPPER_FAN - 1));
            state = merge(state, tree[below * SCALARS + i % SCALARS]);
        }
        tree[LOWER * SCALARS + i] = state;
    }
}

INLINE State merge_totals(State state, LOCAL const State* level, int low, int high) {
    UNROLL_SOME for (int i = low; i < high; i++) state = merge(state, level[i * SCALARS]);
    return state;
}

INLINE State merge_rows(State state, LOCAL const Staged* tile, i64 row, int low, int high) {
#if FEW_MERGES
    Block block = new_block(unstage(tile[MIN(low, ROWS - 1) * SCALARS]), high - low, row + low);
    EACH_LOOK(look, 0) {
        begin_look(&block, look);
        UNROLL_SOME for (int i = low; i < high; i++) {
            look_at(&block, look, unstage(tile[i * SCALARS]), i - low);
        }
    }
    return merge(state, state_of(&block));
#else
    UNROLL_SOME for (int i = low; i < high; i++) {
        state = merge(state, lift(unstage(tile[i * SCALARS]), row + i));
    }
    return state;
#endif
}

// `tile` and `tree` point at the wanted column.
INLINE State reduce_long(LOCAL const Staged* tile, LOCAL const State* tree, i64 row, int low,
                         int high) {
    int first = (low + FAN - 1) / FAN, last = high / FAN;
    State state = merge_rows(nothing(), tile, row, low, first * FAN);
    int upper_first = (low + TALL - 1) / TALL, upper_last = high / TALL;
    if (UPPER > 1 && upper_first < upper_last) {
        state = merge_totals(state, tree, first, upper_first * UPPER_FAN);
        state = merge_totals(state, tree + LOWER * SCALARS, upper_first, upper_last);
        first = upper_last * UPPER_FAN;
    }
    state = merge_totals(state, tree, first, last);
    return merge_rows(state, tile, row, last * FAN, high);
}

typedef struct {
    i64 begin, end;
} Range;

INLINE Range range_of(GLOBAL const i64* offsets, i64 sequence, i64 stop) {
    Range range = {0, 0};
    if (sequence < stop) {
        range.begin = offsets[sequence];
        range.end = offsets[sequence + 1];
    }
    return range;
}

INLINE int side_of(Range range, Window w) {
    return range.begin < w.row ? HEAD : range.end > w.row + w.rows ? TAIL : WHOLE;
}
