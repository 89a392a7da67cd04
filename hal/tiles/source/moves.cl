// Kernels that only move bytes. p and q are a repeated scalar wherever one is needed.

#if defined(FILL)
INLINE Unit produce(Inputs in, Cursor at) { return repeated(in.p, in.q); }

#elif defined(COPY_ROWS)  // a: rows; b: starts, if STARTS
INLINE Unit produce(Inputs in, Cursor at) {
    i64 start = STARTS ? INT64S(in.b)[at.sequence] : at.sequence;
    i64 row = STEP < 0 ? start - 1 - at.position : start + STEP * at.position;
    return UNITS(in.a)[row * in.width + at.column];
}
#if STARTS
#define PER_SEQUENCE(in) INT64S(in.b)
#endif

#elif defined(JOIN_ROWS)  // a, b: rows; c: the offsets of a
INLINE Unit produce(Inputs in, Cursor at) {
    i64 own = INT64S(in.c)[at.sequence] + at.position, end = INT64S(in.c)[at.sequence + 1];
    return UNITS(own < end ? in.a : in.b)[(own < end ? own : at.row - end) * in.width + at.column];
}

#elif defined(DIFFERS)  // a: ids. A unit is one byte, for whether an id is not r
INLINE Unit produce(Inputs in, Cursor at) { return (i64)((GLOBAL const ID*)in.a)[at.column] != in.r; }

#elif defined(RENUMBER)  // a: places in b, or -1
INLINE Unit produce(Inputs in, Cursor at) {
    i64 place = INT64S(in.a)[at.column];
    return place < 0 ? -1 : INT64S(in.b)[place];
}

#elif defined(LOWER_HALVES)  // a: int64s
INLINE Unit produce(Inputs in, Cursor at) { return (Unit)INT64S(in.a)[at.column]; }

#elif defined(MASK_ROWS)  // a: lengths, of type ID; r: the bytes of an element
INLINE u64 low_bytes(i64 count) { return count >= 8 ? ~(u64)0 : ((u64)1 << 8 * MAX(count, 0)) - 1; }
INLINE Unit produce(Inputs in, Cursor at) {
    i64 length = MIN(MAX((i64)((GLOBAL const ID*)in.a)[at.row], 0), in.width * VECTOR_BYTES);
    i64 bytes = length * in.r - at.column * VECTOR_BYTES;
    return repeated(in.p & low_bytes(bytes), in.q & low_bytes(bytes - 8));
}

#elif defined(PAD_ROWS)  // a: rows of r pieces; b: the padding, if PAD_ROW
// An output row is a whole padded sequence. So a unit can hold several pieces, even of narrow rows.
#define PIECES (VECTOR_BYTES / PIECE_BYTES)
typedef WORD(PIECE_BYTES) Piece;
INLINE Unit produce(Inputs in, Cursor at) {
    i64 begin = in.offsets[at.row] * in.r, end = in.offsets[at.row + 1] * in.r;
    i64 source = (LEFT ? end - in.width * PIECES : begin) + at.column * PIECES;
    union {
        Unit unit;
        Piece pieces[PIECES];
    } result;
    result.unit = repeated(in.p, in.q);
    UNROLL for (int k = 0; k < PIECES; k++) {
        if (PAD_ROW) result.pieces[k] = ((GLOBAL const Piece*)in.b)[(at.column * PIECES + k) % in.r];
        if (LEFT ? k >= begin - source : k < end - source) {
            result.pieces[k] = ((GLOBAL const Piece*)in.a)[source + k];
        }
    }
    return result.unit;
}

#elif defined(WINDOW_ROWS)  // a: rows of width / WINDOW units; r: the window's start
INLINE Unit produce(Inputs in, Cursor at) {
    i64 units = in.width / WINDOW;
    i64 source = (at.row + in.r) * units + at.column;
    Unit unit = repeated(in.p, in.q);
    if (source >= (at.row - at.position) * units && source < in.offsets[at.sequence + 1] * units) {
        unit = UNITS(in.a)[source];
    }
    return unit;
}

#elif defined(GATHER)  // a: a table of r rows; b: ids
INLINE Unit produce(Inputs in, Cursor at) {
    i64 id = (i64)((GLOBAL const ID*)in.b)[at.row];
    return UNITS(in.a)[((u64)id < (u64)in.r ? id : 0) * in.width + at.column];
}

// Apart from `produce`, whose loads must not wait for each other's branches.
#define VERIFY verify
INLINE void verify(Inputs in, Cursor at) {
    i64 id = (i64)((GLOBAL const ID*)in.b)[at.row];
    if ((u64)id >= (u64)in.r) report_id(in.status, id, in.r);
}

#elif defined(FIND_TOKENS)  // a: values; b: r sorted tokens. A unit has one byte for each value
INLINE Unit produce(Inputs in, Cursor at) {
    GLOBAL const ID* tokens = (GLOBAL const ID*)in.b;
    ID value = ((GLOBAL const ID*)in.a)[at.column];
    i64 low = 0;
    for (i64 rest = in.r; rest > 1; rest -= rest / 2) {
        if (tokens[low + rest / 2] <= value) low += rest / 2;
    }
    return tokens[low] == value;
}
#endif
