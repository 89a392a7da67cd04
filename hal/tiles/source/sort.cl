// The first launch of merging.cl's sort: all that lies in a tile.

#define MARKS ((TILE + 31) / 32)
#define COUNTED 32  // if no sequence of a tile is longer, counting beats merging

typedef struct {
    u32 marks[MARKS];    // a bit for each row that begins a sequence, or a piece of one
    u32 has_long;        // whether any is too long for counting
    u16 earlier[MARKS];  // the last such row before each word
    u16 ends[TILE];      // at those rows
} Layout;

INLINE void mark(LOCAL Layout* layout, int start, int end) {
    ATOMIC_OR(&layout->marks[start >> 5], 1u << (start & 31));
    if (end - start > COUNTED) ATOMIC_OR(&layout->has_long, 1u);
    layout->ends[start] = (u16)end;
}

INLINE int start_of(LOCAL const Layout* layout, int row) {
    u32 bits = layout->marks[row >> 5] << (31 - (row & 31));
    return bits ? row - (int)LEADING_ZEROS(bits) : layout->earlier[row >> 5];
}

// `pieces` has `rows` items for each column. `counts` gets a 0 for each pass.
KERNEL sort_tiles(OUTPUTS, IN(offsets), IN(plan), OUT(pieces), OUT(counts), OPTIONS, i64 rows,
                  i64 sequences, i64 tiles, i64 whole, i64 passes) {
    READS(Bits, x);
    READS(i64, offsets);
    READS(Cut, plan);
    WRITES(Item, pieces);
    SHARED Item items[TILE + 3];  // counting reads beyond a sequence
    SHARED Layout layout;
    i64 tile = width == 1 ? GROUP : GROUP / width, column = GROUP - tile * width;
    Cut above = cut_at(plan, tile, tiles, sequences, rows);
    Cut below = cut_at(plan, tile + 1, tiles, sequences, rows);
    i64 top = tile * STRIDE, bottom = top + STRIDE;
    bool cut_above = is_cut(above, top, whole), cut_below = is_cut(below, bottom, whole);
    if (!cut_above) top = above.end;
    if (!cut_below) bottom = below.end;
    int size = (int)(bottom - top), limit = k ? (int)MIN(k, TILE) : TILE;
    int head = (int)(MIN(above.end, bottom) - top);  // the rows between are whole sequences
    int tail = cut_below ? (int)MAX(below.begin - top, head) : size;

    for (int i = ITEM; GROUP == 0 && i < passes; i += WG) AT(u32, counts)[i] = 0;
    for (u32 i = ITEM; i < MARKS; i += WG) layout.marks[i] = 0;
    if (ITEM == 0) layout.has_long = 0;
    for (u32 i = ITEM; i < 3; i += WG) items[TILE + i] = LAST_ITEM;
    Item mine[RUN];
    Bits values[RUN];
    i64 at = (top + ITEM) * width + column;
    OWN(j) {
        values[j] = j * WG + ITEM < size ? x[at] : 0;
        at += WG * width;
    }
    OWN(j) {
        Key key = key_of(values[j], (Key)sign, (Key)infinity) ^ (Key)flip;
        items[j * WG + ITEM] = mine[j] = item_of(key, top + j * WG + ITEM);
    }
    BARRIER;
    if (ITEM == 0 && head) mark(&layout, 0, head);
    for (i64 s = above.first + ITEM; s < below.first; s += WG) {
        int start = (int)(offsets[s] - top), end = (int)(MIN(offsets[s + 1], bottom) - top);
        if (start < end) mark(&layout, start, end);
    }
    BARRIER;
    for (int i = ITEM; i < MARKS; i += WG) {
        int word = MAX(i - 1, 0);
        while (word && !layout.marks[word]) word--;
        layout.earlier[i] = (u16)(word * 32 + 31 - (int)LEADING_ZEROS(layout.marks[word] | 1u));
    }
    BARRIER;

    bool merges = layout.has_long != 0;
    int own = ITEM * RUN, targets[RUN];
    if (merges) {  // neighbours trade places, but not across the start of a sequence
        u32 starts = 0;
        OWN(j) {
            mine[j] = items[targets[j] = own + j];
            bool begins = layout.marks[(own + j) >> 5] >> ((own + j) & 31) & 1;
            starts |= (u32)(begins || own + j >= size) << j;
        }
        OWN(turn) {
            _Pragma("unroll") for (int j = 1 + turn % 2; j < RUN; j += 2) {
                Item a = mine[j - 1], b = mine[j];
                bool stay = (starts >> j & 1) || before(a, b);
                mine[j - 1] = either(stay, a, b);
                mine[j] = either(stay, b, a);
            }
        }
    } else {
        OWN(j) {
            int row = j * WG + ITEM, start = row < size ? start_of(&layout, row) : row;
            int end = row < size ? layout.ends[start] : row, place = start;
            UNROLL_NONE for (int i = start; i < end; i += 4) {
                int left = end - i;
                FOUR(u) place += (u < left) & before(items[i + u], mine[j]);
            }
            targets[j] = place;
        }
    }
    BARRIER;
    OWN(j) items[targets[j]] = mine[j];
    BARRIER;

    // Of two neighbouring runs, only the sequence that lies in both has to move.
    for (int level = 0; merges && RUN << level < size; level++) {
        int run = RUN << level, middle = (ITEM >> level | 1) * run, from = 0, count = 0;
        if (middle < size) {
            int start = start_of(&layout, middle), a = MAX(start, middle - run);
            int a_count = MIN(middle - a, limit);
            int b_count = MIN(MIN((int)layout.ends[start] - middle, run), limit);
            from = MAX(a, own);
            count = a_count ? MIN(a + MIN(a_count + b_count, limit), own + RUN) - from : 0;
            if (count > 0) merge(items, a, a_count, middle, b_count, from - a, mine);
        }
        BARRIER;
        OWN(j) if (j < count) items[from + j] = mine[j];
        BARRIER;
    }

    i64 first = column * rows + top;
    for (int i = ITEM; i < MIN(head, limit); i += WG) pieces[first + i] = items[i];
    for (int i = tail + ITEM; i < MIN(size, tail + limit); i += WG) pieces[first + i] = items[i];
    if (!k) {
        for (int i = head + ITEM; i < tail; i += WG) EMIT(items[i], top + i, column)
    } else {
        i64 s = above.first + ITEM / limit, stop = below.first - cut_below;
        for (int rank = ITEM % limit, skip = WG / limit, step = WG % limit; s < stop;) {
            i64 row = offsets[s] + rank;
            if (row < offsets[s + 1]) EMIT(items[row - top], s * k + rank, column)
            rank += step;
            s += skip + (rank >= limit);
            rank -= rank >= limit ? limit : 0;
        }
    }
}
