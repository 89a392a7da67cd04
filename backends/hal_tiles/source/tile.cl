// A tile of ROWS rows by COLUMNS vectors in local memory, and reductions over ranges of its rows.
//
// Above the rows stand two levels of totals, of FAN and of FAN * FAN rows each. One work-item can
// therefore reduce any range in a few dozen steps, so long and short sequences take the same path,
// and nothing depends on how many lanes run together.

#define DENSE 0     // the rows of x
#define GATHERED 1  // x[ids[r]], times factors[r] if SCALED
#define PRODUCT 2   // the rows of x times those of factors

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

#define CELLS (ROWS * COLUMNS)
#define TILE_WORDS (CELLS * CELL_BYTES / 16)
#define LOWER (ROWS / FAN)
#define UPPER (LOWER / FAN)
#define TREE ((LOWER + UPPER) * COLUMNS)
#define SHORT (2 * FAN)  // ranges up to this length skip the totals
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
    i64 id_limit;
} Source;

// Work-items fetch a batch before they store any of it, to keep many loads in flight.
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
#if SOURCE == GATHERED
        UNROLL for (int k = 0; k < BATCH; k++) {
            if ((u64)rows[k] >= (u64)from.id_limit) {
                report_id(from.status, rows[k]);
                rows[k] = 0;
            }
        }
#endif
        UNROLL for (int k = 0; k < BATCH; k++) {
            int i = base + k * WG;
            i64 at = rows[k] * w.width + w.column + MIN(i % COLUMNS, w.columns - 1);
            Vector x = load(from.x, at);
#if SOURCE == PRODUCT
            Vector factors = load(from.factors, at);
            EACH(v) cells[k].e[v] = widen(x.e[v]) * widen(factors.e[v]);
#elif SCALED
            ACC factor = widen(from.factors[w.row + MIN(i / COLUMNS, w.rows - 1)]);
            EACH(v) cells[k].e[v] = widen(x.e[v]) * factor;
#else
            cells[k].word = x.word;
#endif
        }
        UNROLL for (int k = 0; k < BATCH; k++) {
            if (CELLS % (BATCH * WG) == 0 || base + k * WG < CELLS) {
                tile[base + k * WG] = cells[k].word;
            }
        }
    }
}

INLINE void stage(LOCAL Word16* tile, Source from, Window w) {
#if FLAT
    // The tile holds whole rows, so it is one aligned range, however narrow a row is.
    if (w.rows == ROWS) {
        GLOBAL const Word16* words = (GLOBAL const Word16*)(from.x + w.row * (COLUMNS * V));
        for (int base = ITEM; base < TILE_WORDS; base += WORD_BATCH * WG) {
            Word16 batch[WORD_BATCH];
            UNROLL for (int k = 0; k < WORD_BATCH; k++) {
                batch[k] = words[MIN(base + k * WG, TILE_WORDS - 1)];
            }
            UNROLL for (int k = 0; k < WORD_BATCH; k++) {
                if (base + k * WG < TILE_WORDS) tile[base + k * WG] = batch[k];
            }
        }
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

// Reduces `count` rows from `first`, taking the j-th as (j + turn) & mask.
INLINE States fold(LOCAL const CellWord* tile, Window w, int column, int first, int count, int turn,
                   int mask) {
    States states = no_states();
    for (int j = 0; j < count; j++) {
        int row = first + ((j + turn) & mask);
        Cell cell = cell_at(tile, row, column);
#if REDUCE == EXPONENTIALS
        EACH(v) states.e[v].value = FMAX(states.e[v].value, unstage(cell.e[v]));
#else
        EACH(v) states.e[v] = merge(states.e[v], lift(unstage(cell.e[v]), w.row + row));
#endif
    }
#if REDUCE == EXPONENTIALS
    EACH(v) states.e[v].value = MIN(states.e[v].value, LARGEST);
    for (int j = 0; j < count; j++) {
        Cell cell = cell_at(tile, first + ((j + turn) & mask), column);
        EACH(v) states.e[v].sum += EXP(unstage(cell.e[v]) - states.e[v].value);
    }
#endif
    return states;
}

// Call after a barrier, and follow with one. Neighbouring work-items start at different rows of
// their blocks, or they would all hit one bank of local memory.
INLINE void total_lower(LOCAL States* tree, LOCAL const CellWord* tile, Window w) {
    for (int i = ITEM; i < w.rows / FAN * COLUMNS; i += WG) {
        tree[i] = fold(tile, w, i % COLUMNS, i / COLUMNS * FAN, FAN, i / COLUMNS, FAN - 1);
    }
}

INLINE void total_upper(LOCAL States* tree, Window w) {
    for (int i = ITEM; i < w.rows / (FAN * FAN) * COLUMNS; i += WG) {
        int block = i / COLUMNS;
        States states = no_states();
        UNROLL for (int j = 0; j < FAN; j++) {
            int below = block * FAN + ((j + block) & (FAN - 1));
            states = merge_states(states, tree[below * COLUMNS + i % COLUMNS]);
        }
        tree[LOWER * COLUMNS + i] = states;
    }
}

INLINE States merge_totals(States states, LOCAL const States* level, int low, int high) {
    for (int i = low; i < high; i++) states = merge_states(states, level[i * COLUMNS]);
    return states;
}

INLINE States reduce_rows(LOCAL const CellWord* tile, LOCAL const States* tree, Window w,
                          int column, int low, int high) {
    int first = (low + FAN - 1) / FAN, last = high / FAN;
    bool brief = high - low <= SHORT;
    States states = fold(tile, w, column, low, (brief ? high : first * FAN) - low, 0, -1);
    if (brief) return states;
    int upper_first = (first + FAN - 1) / FAN, upper_last = last / FAN;
    if (upper_first < upper_last) {
        states = merge_totals(states, tree + column, first, upper_first * FAN);
        states = merge_totals(states, tree + LOWER * COLUMNS + column, upper_first, upper_last);
        first = upper_last * FAN;
    }
    states = merge_totals(states, tree + column, first, last);
    return merge_states(states, fold(tile, w, column, last * FAN, high - last * FAN, 0, -1));
}

// The work-items form TEAMS teams, each of which takes one sequence at a time.
#define TEAMS (WG / COLUMNS)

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
