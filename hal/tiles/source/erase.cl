// Erasing tokens. `marks` has a bit for each row that stays, and `before` counts the bits before
// each of its words.

#define WORDS (TILE / 32)
#define TURNS (TILE / WG)

INLINE i64 kept_before(GLOBAL const u32* marks, GLOBAL const i64* before, i64 row) {
    return before[row >> 5] + POPCOUNT(marks[row >> 5] & ((1u << (row & 31)) - 1));
}

KERNEL mark_rows(IN(x), IN(tokens), OUT(marks), i64 rows, i64 count) {
    READS(ID, x);
    READS(ID, tokens);
    WRITES(u32, marks);
    SHARED u32 flags[WORDS * 8];  // a byte for each row
    i64 first = GROUP * TILE;
    ID values[TURNS];
    u32 lows[TURNS];
    UNROLL for (int k = 0; k < TURNS; k++) {
        values[k] = x[MIN(first + k * WG + ITEM, rows - 1)];
        lows[k] = 0;
    }
    for (u32 rest = (u32)count; rest > 1; rest -= rest / 2) {
        UNROLL for (int k = 0; k < TURNS; k++) {
            if (tokens[lows[k] + rest / 2] <= values[k]) lows[k] += rest / 2;
        }
    }
    UNROLL for (int k = 0; k < TURNS; k++) {
        bool stays = tokens[lows[k]] != values[k];
        ((LOCAL u8*)flags)[k * WG + ITEM] = stays && first + k * WG + ITEM < rows;
    }
    BARRIER;
    if (ITEM < WORDS && first + ITEM * 32 <= rows) {
        u32 bits = 0;  // the product gathers the lowest bits of four bytes
        UNROLL for (int j = 0; j < 8; j++) bits |= flags[ITEM * 8 + j] * 0x10204080u >> 28 << 4 * j;
        marks[GROUP * WORDS + ITEM] = bits;
    }
}

// The same for aligned bytes and one token, as in a mask. A work-item makes a word.
KERNEL mark_bytes(IN(x), IN(tokens), OUT(marks), i64 rows) {
    i64 word = GROUP * WG + ITEM, left = rows - word * 32;
    u8 token = *AT(const u8, tokens);
    u32 bits = 0;
    if (left >= 32) {
        union {
            Word16 words[2];
            u8 e[32];
        } bytes;
        UNROLL for (int k = 0; k < 2; k++) bytes.words[k] = AT(const Word16, x)[2 * word + k];
        UNROLL for (int j = 0; j < 32; j++) bits |= (u32)(bytes.e[j] != token) << j;
    } else {
        for (int j = 0; j < left; j++) bits |= (u32)(AT(const u8, x)[word * 32 + j] != token) << j;
    }
    if (left >= 0) AT(u32, marks)[word] = bits;
}

// A length has `size` bytes: 2 or 8, or 0 if none is wanted.
KERNEL shrink_offsets(IN(offsets), IN(marks), IN(before), OUT(lengths), OUT(out), i64 sequences,
                      i64 size) {
    READS(i64, offsets);
    READS(u32, marks);
    READS(i64, before);
    WRITES(i64, out);
    i64 i = GROUP * WG + ITEM;
    if (i >= sequences) return;
    i64 begin = kept_before(marks, before, offsets[i]);
    i64 end = kept_before(marks, before, offsets[i + 1]);
    if (i == 0) out[0] = 0;
    out[i + 1] = end;
    if (size == 2) {
        AT(u16, lengths)[i] = (u16)(end - begin);
    } else if (size) {
        AT(i64, lengths)[i] = end - begin;
    }
}

KERNEL keep_rows(IN(x), IN(marks), IN(before), OUT(out), i64 rows) {
    READS(ID, x);
    READS(u32, marks);
    READS(i64, before);
    WRITES(ID, out);
    i64 first = GROUP * TILE + ITEM, targets[TURNS];
    ID values[TURNS];
    UNROLL for (int k = 0; k < TURNS; k++) {
        i64 row = MIN(first + k * WG, rows - 1), target = kept_before(marks, before, row);
        values[k] = x[row];
        targets[k] = marks[row >> 5] >> (row & 31) & 1 ? target : -1;
    }
    UNROLL for (int k = 0; k < TURNS; k++) {
        if (first + k * WG < rows && targets[k] >= 0) out[targets[k]] = values[k];
    }
}
