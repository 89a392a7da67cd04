// From sorted keys to the offset at which each id's begin. With `widens`, also the values as i64.
//
// Where the key changes, a work-item writes the offsets of the ids between, but only within the
// two keys' own blocks of ids. Blocks that hold no key have a work-item each, so that no gap is long.

#define BLOCK 32
#define KEYS_EACH 4

KERNEL find_groups(IN(keys), IN(values), OUT(offsets), OUT(order), i64 count, i64 limit,
                   i64 block_groups, i64 widens) {
    READS(KEY, keys);
    READS(KEY, values);
    WRITES(i64, offsets);
    WRITES(i64, order);
    if (GROUP < block_groups) {
        i64 id = (GROUP * WG + ITEM) * BLOCK, low = 0, high = count;
        while (low < high) {
            i64 middle = low + (high - low) / 2;
            bool below = (i64)keys[middle] < id;
            low = below ? middle + 1 : low;
            high = below ? high : middle;
        }
        if ((low < count ? (i64)keys[low] : limit) >= id + BLOCK) {
            for (int j = 0; j < BLOCK; j++) offsets[id + j] = low;
        }
        return;
    }
    i64 first = (GROUP - block_groups) * (KEYS_EACH * WG) + ITEM;
    KEY befores[KEYS_EACH], heres[KEYS_EACH];
    UNROLL for (int k = 0; k < KEYS_EACH; k++) {
        i64 i = MIN(first + k * WG, count);
        befores[k] = i ? keys[i - 1] + 1 : 0;
        heres[k] = i < count ? keys[i] : (KEY)limit;
    }
    UNROLL for (int k = 0; k < KEYS_EACH; k++) {
        i64 i = first + k * WG;
        if (widens && i < count) order[i] = values[i];
        if (i > count) continue;
        for (KEY id = befores[k]; id <= heres[k]; id++) {
            if (id % BLOCK == 0) id = heres[k] / BLOCK * BLOCK;
            offsets[id] = i;
        }
    }
}
