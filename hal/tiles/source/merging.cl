// Merge sorts within sequences, a column at a time. For the best k, every run is cut to k items.
//
// Tiles begin STRIDE rows apart, but an edge moves past a sequence of at most `whole` rows. A group
// sorts all that lies in its tile, in local memory. A sequence that edges still cut leaves its
// *pieces* in scratch memory. Each pass merges those four runs at a time, counted from the
// sequence's first piece, so a sequence takes part only in the passes that its own length needs.
// There, a piece stands for the share of the output that lies in its rows.

#define TILE (WG * RUN)
#define STRIDE (TILE - whole)
// A work-item's items must stay in registers. PoCL 3.0 loses half of a wide one that does not.
#define OWN(j) _Pragma("unroll") for (int j = 0; j < RUN; j++)

// `k` is 0 for a whole sort. Bit 0 of `wanted` asks for `index`, and bit 1 for `out`.
#define OUTPUTS IN(x), OUT(index), OUT(out)
#define OPTIONS i64 width, i64 k, i64 sign, i64 infinity, i64 flip, i64 wanted
#define EMIT(item, to, column)                                                               \
    {                                                                                        \
        Item emitted = item;                                                                 \
        i64 cell = (to) * width + (column), from = (i64)emitted.row;                         \
        if (wanted & 1) AT(i64, index)[cell] = from;                                         \
        if (wanted & 2) {                                                                    \
            AT(Bits, out)[cell] = bits_of(emitted.key ^ (Key)flip, (Key)sign, (Key)infinity, \
                                          AT(const Bits, x) + from * width + (column));      \
        }                                                                                    \
    }

INLINE bool is_cut(Cut cut, i64 edge, i64 whole) {
    return cut.end > edge && cut.end - cut.begin > whole;
}

#define FOUR(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

// `mine[j]` becomes item `first + j` of the merged runs, as far as they go.
INLINE void merge(LOCAL const Item* items, int a, int a_count, int b, int b_count, int first,
                  Item* mine) {
    int taken = MAX(first - b_count, 0);  // of the items before that, from the first run
    for (int high = MIN(first, a_count); taken < high;) {
        int middle = (taken + high) >> 1;
        if (before(items[a + middle], items[b + first - 1 - middle])) {
            taken = middle + 1;
        } else {
            high = middle;
        }
    }
    // `held` is the next of one run, and `next` that of the other, which may be the lesser.
    int a_end = a + a_count, b_end = b + b_count, at = a + taken, held_at = b + first - taken;
    Item held = LAST_ITEM;
    if (held_at < b_end) held = items[held_at];
    OWN(j) {
        Item next = LAST_ITEM;
        if (at != a_end && at < b_end) next = items[at];
        bool stays = before(next, held);
        int other = stays ? held_at : at;
        at = (stays ? at : held_at) + 1;
        held_at = other;
        mine[j] = either(stays, next, held);
        held = either(stays, held, next);
    }
}

// A group's work in a pass: the items [begins, ends) of four runs. They go to the item `to`, or
// with a `column` to that row of the output.
typedef struct {
    i64 begins[4], ends[4], to, column;
} Merge;
