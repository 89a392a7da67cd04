// Counting the rows that each sequence gives, and numbering tuples of rows.

#define CLIPPED 0
#define COMBINATIONS 1
#define PRODUCT 2
#define SLICES 3
#define PICKED 4

#define MOST ((i64)1 << 50)  // counts stop here, so 2048 of them can be added
#define TURNS 7              // odd, which spreads the work-items over the banks
#define TILE (TURNS * WG)

// For factors that are not negative. It stops at 2^62.
INLINE i64 times(i64 a, i64 b) {
    i64 most = (i64)1 << 62;
    return (a | b) >> 31 && b && a > most / b ? most : a * b;
}

INLINE i64 ways(i64 length, i64 n) {
    if (n == 2) return MIN(times(length, MAX(length - 1, 0)) >> 1, MOST);
    i64 count = length >= n;
    for (i64 i = 0; i < MIN(n, length - n) && count < MOST; i++) {
        count = times(count, length - i) / (i + 1);
    }
    return MIN(count, MOST);
}

// The counts of the work-item's sequences from `top` on, and their first rows. Each kind has its
// own loop, without branches, so that the loads overlap.
INLINE void count_some(GLOBAL const i64* starts, GLOBAL const i64* ends, GLOBAL const i64* other,
                       i64 kind, i64 n, bool has_starts, i64 top, i64 last, i64* counts,
                       u64* firsts) {
    if (kind == SLICES) {
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 i = MIN(top + k * WG, last), skip = starts[i], count = ends[i];
            i64 begin = other[i], room = other[i + 1] - begin;
            counts[k] = ((skip | count) < 0) | (count > room - MAX(skip, 0)) ? MOST : count;
            firsts[k] = (u64)begin + (u64)skip;
        }
    } else if (kind == PICKED && has_starts && other[n] >> 32 == 0) {
        GLOBAL const u32* halves = (GLOBAL const u32*)starts;  // the lower ones of `other`
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 id = ends[MIN(top + k * WG, last)], i = (u64)id < (u64)n ? id : 0;
            u32 begin = halves[i], count = halves[i + 1] - begin;
            counts[k] = i == id ? count : MOST;
            firsts[k] = begin;
        }
    } else if (kind == PICKED) {
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 id = ends[MIN(top + k * WG, last)], i = (u64)id < (u64)n ? id : 0;
            i64 begin = other[i], count = other[i + 1] - begin;
            counts[k] = i == id ? count : MOST;
            firsts[k] = begin;
        }
    } else {
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 i = MIN(top + k * WG, last), end = ends[i];
            counts[k] = end - (has_starts ? starts[i] : 0);
            firsts[k] = end;
        }
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 i = MIN(top + k * WG, last), count = counts[k];
            if (count < 0) {
                count = MOST;
            } else if (kind == PRODUCT) {
                count = times(count, other[i + 1] - other[i]);
            } else {
                count = kind == CLIPPED ? MIN(count, n) : ways(count, n);
            }
            counts[k] = count;
            firsts[k] -= count;
        }
    }
}

// A group takes `run` sequences, a tile at a time. Without `finishes` it only leaves its total,
// and of PICKED sequences the counts, as those are slow to find again. With it, the turn before the
// first adds up the totals of the groups before.
KERNEL count_tiles(IN(starts), IN(ends), IN(other), OUT(totals), OUT(firsts), OUT(out),
                   i64 sequences, i64 kind, i64 n, i64 has_starts, i64 has_firsts, i64 run,
                   i64 finishes) {
    READS(i64, starts);
    READS(i64, ends);
    READS(i64, other);
    WRITES(i64, totals);
    WRITES(i64, out);
    SHARED Scan scan;
    SHARED i64 cells[TILE], reached;
    i64 first = GROUP * run, stop = MIN(first + run, sequences), base = 0;
    i64 stride = finishes ? TILE : run;
    for (i64 top = first - (finishes && GROUP ? TILE : 0); top < stop; top += stride) {
        UNROLL for (int k = 0; k < TURNS; k++) cells[k * WG + ITEM] = 0;
        for (i64 at = MAX(top, first) + ITEM; at < MIN(top + stride, stop); at += TILE) {
            i64 counts[TURNS];
            u64 rows[TURNS];
            count_some(starts, ends, other, kind, n, has_starts, at, stop - 1, counts, rows);
            UNROLL for (int k = 0; k < TURNS; k++) {
                if (at + k * WG >= stop) continue;
                if (has_firsts) AT(u64, firsts)[at + k * WG] = rows[k];
                if (kind == PICKED) out[at + k * WG] = counts[k];
                cells[k * WG + ITEM] = MIN(cells[k * WG + ITEM] + MIN(counts[k], MOST), MOST);
            }
        }
        BARRIER;
        i64 mine = 0;
        UNROLL for (int j = 0; j < TURNS; j++) mine += cells[ITEM * TURNS + j];
        for (i64 group = ITEM; top < first && group < GROUP; group += WG) mine += totals[group];
        i64 sum = base + sum_before(&scan, mine);
        if (ITEM == WG - 1) reached = MIN(sum + mine, MOST);
        UNROLL for (int j = 0; j < TURNS; j++) {
            sum += cells[ITEM * TURNS + j];
            cells[ITEM * TURNS + j] = MIN(sum, MOST);
        }
        BARRIER;
        base = reached;
        UNROLL for (int k = 0; k < TURNS; k++) {
            i64 i = top + k * WG + ITEM;
            if (finishes && top >= first && i < stop) out[i + 1] = cells[k * WG + ITEM];
        }
    }
    if (ITEM == 0 && !finishes) totals[GROUP] = base;
    if (ITEM == 0 && finishes && GROUP == 0) out[0] = 0;
}

// Member `slot` of the combination that has `later` ones after it. Counted from the sequence's
// end, each member is the greatest whose combinations of the remaining size fit into that number.
INLINE i64 member(i64 length, i64 n, i64 slot, i64 later) {
    i64 found = length;
    for (i64 k = n; k >= n - slot; k--) {
        if (k == 1) return length - 1 - later;
        i64 high = found;
        for (found = k - 1; high - found > 1;) {
            i64 middle = (found + high) >> 1;
            if (ways(middle, k) <= later) {
                found = middle;
            } else {
                high = middle;
            }
        }
        later -= ways(found, k);
    }
    return length - 1 - found;
}

KERNEL number_tuples(IN(offsets), IN(other), IN(edges), OUT(out), i64 sequences, i64 rows,
                     i64 kind, i64 n, i64 slot) {
    READS(i64, offsets);
    READS(i64, other);
    READS(i64, edges);
    WRITES(i64, out);
    SHARED i64 bounds[2];  // the tile's rows search only among its own sequences
    i64 top = GROUP * TILE, stop = MIN(top + TILE, rows);
    for (int side = ITEM; side < 2; side += WG) {
        bounds[side] = first_from(edges, 1, sequences, side ? stop : top + 1);
    }
    BARRIER;
    for (i64 row = top + ITEM; row < stop; row += WG) {
        i64 s = first_from(edges, bounds[0], bounds[1], row + 1) - 1, begin = offsets[s];
        if (kind == PRODUCT) {
            i64 rank = row - edges[s], length = other[s + 1] - other[s];
            out[row] = slot ? other[s] + rank % length : begin + rank / length;
        } else {
            out[row] = begin + member(offsets[s + 1] - begin, n, slot, edges[s + 1] - 1 - row);
        }
    }
}
