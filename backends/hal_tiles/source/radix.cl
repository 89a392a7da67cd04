// One stable pass of a radix sort, on the four bits from `shift`. A work-item takes RUN keys.

#define DIGITS 16
#define RUN 16

// Returns the sum of `mine` over the work-items before this one.
INLINE i64 sum_before(LOCAL i64* sums, i64 mine) {
    sums[ITEM] = mine;
    BARRIER;
    for (int step = 1; step < WG; step *= 2) {
        i64 earlier = ITEM >= step ? sums[ITEM - step] : 0;
        BARRIER;
        sums[ITEM] += earlier;
        BARRIER;
    }
    return sums[ITEM] - mine;
}

// Leaves in ranks[digit * WG + item] how many of the group's keys sort before that item's keys of
// that digit, and their total at the end.
INLINE void rank_digits(LOCAL u16* ranks, LOCAL i64* sums, GLOBAL const u64* keys, i64 count,
                        int shift) {
    for (int digit = 0; digit < DIGITS; digit++) ranks[digit * WG + ITEM] = 0;
    i64 first = (GROUP * WG + ITEM) * RUN;
    for (i64 i = first; i < MIN(first + RUN, count); i++) {
        ranks[(keys[i] >> shift & (DIGITS - 1)) * WG + ITEM]++;
    }
    BARRIER;
    int total = 0;
    for (int j = 0; j < DIGITS; j++) total += ranks[ITEM * DIGITS + j];
    total = (int)sum_before(sums, total);
    for (int j = 0; j < DIGITS; j++) {
        int here = ranks[ITEM * DIGITS + j];
        ranks[ITEM * DIGITS + j] = (u16)total;
        total += here;
    }
    if (ITEM == WG - 1) ranks[DIGITS * WG] = (u16)total;
    BARRIER;
}

KERNEL count_digits(IN(keys), OUT(counts), i64 count, i64 groups, i64 shift) {
    READS(u64, keys);
    WRITES(i64, counts);
    SHARED u16 ranks[DIGITS * WG + 1];
    SHARED i64 sums[WG];
    rank_digits(ranks, sums, keys, count, (int)shift);
    for (int digit = ITEM; digit < DIGITS; digit += WG) {
        counts[digit * groups + GROUP] = ranks[(digit + 1) * WG] - ranks[digit * WG];
    }
}

// One group a digit: turns its counts into running sums, and puts its total behind all counts.
KERNEL scan_counts(OUT(counts), i64 groups) {
    WRITES(i64, counts);
    SHARED i64 sums[WG];
    GLOBAL i64* mine = counts + GROUP * groups;
    i64 share = (groups + WG - 1) / WG, first = ITEM * share, stop = MIN(first + share, groups);
    i64 total = 0;
    for (i64 i = first; i < stop; i++) total += mine[i];
    total = sum_before(sums, total);
    for (i64 i = first; i < stop; i++) {
        i64 here = mine[i];
        mine[i] = total;
        total += here;
    }
    if (ITEM == WG - 1) counts[DIGITS * groups + GROUP] = total;
}

KERNEL move_keys(IN(keys), IN(counts), OUT(sorted), i64 count, i64 groups, i64 shift) {
    READS(u64, keys);
    READS(i64, counts);
    WRITES(u64, sorted);
    SHARED u16 ranks[DIGITS * WG + 1];
    SHARED i64 sums[WG];
    SHARED i64 bases[DIGITS];
    rank_digits(ranks, sums, keys, count, (int)shift);
    for (int digit = ITEM; digit < DIGITS; digit += WG) {
        i64 base = counts[digit * groups + GROUP] - ranks[digit * WG];
        for (int lower = 0; lower < digit; lower++) base += counts[DIGITS * groups + lower];
        bases[digit] = base;
    }
    BARRIER;
    i64 first = (GROUP * WG + ITEM) * RUN;
    for (i64 i = first; i < MIN(first + RUN, count); i++) {
        int digit = keys[i] >> shift & (DIGITS - 1);
        sorted[bases[digit] + ranks[digit * WG + ITEM]++] = keys[i];
    }
}
