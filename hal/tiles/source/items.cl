// What a sort moves: a key and a row's number. No two items tie, so any sort of them is stable.

typedef WORD(BYTES) Bits;

#if WIDE
typedef u64 Key;
typedef i64 Count;
#else
typedef u32 Key;
typedef u32 Count;
#endif

// Of one u64, a compiler would make each exchange a minimum and a maximum, and compare for each.
typedef struct ALIGNED(8) {
    Key row, key;
} Item;

INLINE Item item_of(Key key, i64 row) {
    Item item;
    item.key = key;
    item.row = (Key)row;
    return item;
}

INLINE bool before(Item a, Item b) {
    if (WIDE) return a.key < b.key || (a.key == b.key && a.row < b.row);
    return ((u64)a.key << 32 | a.row) < ((u64)b.key << 32 | b.row);
}

INLINE Item either(bool first, Item a, Item b) {
    return item_of(first ? a.key : b.key, (i64)(first ? a.row : b.row));
}

#define LAST_ITEM item_of(~(Key)0, -1)

// One kernel serves all dtypes of a size. `sign` is that bit if there is one, and `infinity` is 0
// for integers. Both zeros get the key `sign`, and all NaNs the greatest.
INLINE Key key_of(Key bits, Key sign, Key infinity) {
    Key size = bits & (sign - 1);
    if (!infinity) return bits ^ sign;
    return size > infinity ? 2 * sign - 1 : bits == size ? sign + size : sign - size;
}

// The inverse, which spares a read at random unless the key has lost bits.
INLINE Bits bits_of(Key key, Key sign, Key infinity, GLOBAL const Bits* source) {
    if (infinity && (key == sign || key == 2 * sign - 1)) return *source;
    return (Bits)(infinity && key < sign ? 2 * sign - key : key ^ sign);
}
