// The merges of one pass of merging.cl's sort.

#define HALFWAY(low, high) ((low) + ((high) - (low)) / 2)

// Finds how many of the first `count` merged items come from each of four runs. Each answer lies
// from its `lows` to its `highs`, which meet there.
//
// If fewer than `count` items stand before the ranges' middles, the least middle item is among the
// first. Otherwise the greatest is not. Either halves a range.
INLINE void split(GLOBAL const Item* pieces, const i64* starts, Count count, Count* lows,
                  Count* highs) {
    Item middles[4];
    FOUR(i) {
        i64 middle = starts[i] + HALFWAY(lows[i], highs[i]);
        middles[i] = pieces[lows[i] < highs[i] ? middle : starts[0]];
    }
    for (;;) {
        Count reached = 0, low = 0, high = 0;
        FOUR(i) reached += HALFWAY(lows[i], highs[i]);
        bool more = reached < count;
        int chosen = -1;
        i64 start = 0;
        Item item = middles[0];
        FOUR(i) {
            if (lows[i] < highs[i] && (chosen < 0 || before(middles[i], item) == more)) {
                chosen = i, item = middles[i], start = starts[i], low = lows[i], high = highs[i];
            }
        }
        if (chosen < 0) return;
        Count middle = HALFWAY(low, high);
        low = more ? middle + 1 : low;
        high = more ? high : middle;
        if (low < high) {
            middle = HALFWAY(low, high);
            item = pieces[start + middle];
            PREFETCH(pieces + start + HALFWAY(low, middle));
            PREFETCH(pieces + start + HALFWAY(middle, high));
        }
        FOUR(i) if (i == chosen) lows[i] = low, highs[i] = high, middles[i] = item;
    }
}

// A work-item for each column of a tile's first and last piece. Those with work list it, in any
// order, so a pass that has little to do costs little.
KERNEL plan_merges(IN(plan), IN(pieces), OUT(counts), OUT(listed), OUT(merges), i64 width, i64 k,
                   i64 rows, i64 tiles, i64 whole, i64 pass) {
    READS(Cut, plan);
    READS(Item, pieces);
    i64 number = GROUP * WG + ITEM, column = number % width, piece = number / width;
    i64 tile = piece < tiles ? piece : piece - tiles, edge = tile + (piece >= tiles);
    if (tile >= tiles) return;
    Cut cut = plan[edge];
    if (!is_cut(cut, edge * STRIDE, whole) || (edge > tile && cut.begin < tile * STRIDE)) return;
    i64 origin = cut.begin / STRIDE, count = (cut.end - 1) / STRIDE + 1 - origin;
    i64 run = (i64)1 << 2 * pass, left = origin + ((tile - origin) & -4 * run);
    i64 top = MAX(left * STRIDE, cut.begin), limit = k ? k : rows, starts[4], total = 0;
    Count sizes[4], lows[4], highs[4];
    FOUR(i) {
        i64 start = MAX((left + i * run) * STRIDE, top);
        i64 end = MIN((left + (i + 1) * run) * STRIDE, cut.end);
        starts[i] = column * rows + start;
        total += sizes[i] = (Count)MIN(MAX(end - start, 0), limit);
    }
    i64 first = MAX(tile * STRIDE - top, 0);
    i64 stop = MIN((tile + 1) * STRIDE - top, MIN(total, limit));
    if (count <= run || first >= stop) return;

    GLOBAL Merge* work = AT(Merge, merges) + number;
    bool last = count <= 4 * run;
    work->column = last ? column : -1;
    work->to = first + (!last ? starts[0] : k ? (cut.first - 1) * k : top);
    AT(i64, listed)[ATOMIC_NEXT(AT(u32, counts) + pass)] = number;
    // Where a piece begins, the one before ends. Only the last one looks for its own end.
    i64 earlier = number + (tile - 1 == origin ? tiles - 1 : -1) * width;
    for (int side = 0; side <= (stop == MIN(total, limit)); side++) {
        i64 wanted = side ? stop : first;
        FOUR(i) {
            lows[i] = (Count)MAX(sizes[i] - (total - wanted), 0);
            highs[i] = (Count)MIN(wanted, (i64)sizes[i]);
        }
        split(pieces, starts, (Count)wanted, lows, highs);
        FOUR(i) {
            i64 found = starts[i] + lows[i];
            if (!side) work->begins[i] = found;
            if (side || first) AT(Merge, merges)[side ? number : earlier].ends[i] = found;
        }
    }
}
