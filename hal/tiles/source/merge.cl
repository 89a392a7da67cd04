// One pass of merging.cl's sort. Groups take turns with the merges that merge_plan.cl has listed.

#define CROWDED (LEAST_WHOLE < RUN - 1)  // too few work-items to merge both pairs of runs at once

// The `number`-th share of merging the runs [a, b) and [b, end).
INLINE void merge_in_place(LOCAL Item* items, int a, int b, int end, int number) {
    int own = a + number * RUN, count = a < b && b < end ? end - own : 0;
    Item mine[RUN];
    if (count > 0) merge(items, a, b - a, b, end - b, own - a, mine);
    BARRIER;
    OWN(j) if (j < count) items[own + j] = mine[j];
    BARRIER;
}

KERNEL merge_pieces(OUTPUTS, IN(counts), IN(listed), IN(merges),
                    ALIASED(pieces), ALIASED(merged), OPTIONS, i64 pass,
                    i64 groups) {
    READS(Merge, merges);
    READS(Item, pieces);
    WRITES(Item, merged);
    SHARED Item items[TILE];
    i64 count = AT(const u32, counts)[pass];
    i64 next = GROUP < count ? AT(const i64, listed)[GROUP] : 0;
    for (i64 turn = GROUP; turn < count; turn += groups) {
        i64 number = next;
        next = AT(const i64, listed)[MIN(turn + groups, count - 1)];
        i64 to = merges[number].to, column = merges[number].column, top = merges[number].begins[0];
        Count shifts[4];
        int ends[4], size = 0;
        FOUR(i) {
            shifts[i] = (Count)(merges[number].begins[i] - top - size);
            ends[i] = size += (int)(merges[number].ends[i] - merges[number].begins[i]);
        }
        Item mine[RUN];
        OWN(j) {
            int i = MIN(j * WG + ITEM, size - 1);
            Count low = i < ends[0] ? shifts[0] : shifts[1];
            Count high = i < ends[2] ? shifts[2] : shifts[3];
            mine[j] = (pieces + top)[(Count)(i + (i < ends[1] ? low : high))];
        }
        // For the turn before. Here, it also has all those loads start together: as `pieces` and
        // `merged` are ALIASED, none may move past it.
        BARRIER;
        OWN(j) items[j * WG + ITEM] = mine[j];
        BARRIER;
        for (int pair = 0; pair <= CROWDED; pair++) {
            // So many work-items are busy with the first pair.
            int busy = CROWDED ? (pair ? 0 : WG) : (ends[1] + RUN - 1) / RUN;
            bool early = ITEM < busy;
            merge_in_place(items, early ? 0 : ends[1], early ? ends[0] : ends[2],
                           early ? ends[1] : size, early ? ITEM : ITEM - busy);
        }
        merge_in_place(items, 0, ends[1], size, ITEM);
        for (int i = ITEM; i < size; i += WG) {
            if (column < 0) {
                merged[to + i] = items[i];
            } else {
                EMIT(items[i], to + i, column)
            }
        }
    }
}
