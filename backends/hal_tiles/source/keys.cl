// Grouping by id is a sort of keys that hold the id above the position, which keeps it stable.

KERNEL pack_keys(IN(ids), OUT(status), OUT(keys), i64 count, i64 limit, i64 shift) {
    READS(ID, ids);
    WRITES(i64, status);
    WRITES(u64, keys);
    i64 i = GROUP * WG + ITEM;
    if (i >= count) return;
    i64 id = (i64)ids[i];
    if ((u64)id >= (u64)limit) {
        report_id(status, id);
        id = 0;
    }
    keys[i] = (u64)id << shift | (u64)i;
}

KERNEL unpack_keys(IN(keys), OUT(offsets), OUT(order), i64 count, i64 limit, i64 shift) {
    READS(i64, keys);
    WRITES(i64, offsets);
    WRITES(i64, order);
    i64 i = GROUP * WG + ITEM;
    if (i < count) order[i] = keys[i] & (((i64)1 << shift) - 1);
    if (i <= limit) offsets[i] = first_from(keys, 0, count, i << shift);
}
