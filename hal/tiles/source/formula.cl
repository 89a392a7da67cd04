// What a formula's text needs. That follows this file, from formula_source.py:
//
//   MORE_TENSORS, MORE_SCALARS   its parameters of a kernel
//   Inputs, INPUTS               a struct of those, and its initialiser inside the kernel
//   Value                        the type of its value
//   compute(in, &bad, row, column, values)   some elements in a row, from a multiple of that many.
//                                If the formula is flat, `column` may go on into later rows.
//   LOOKUPS, look_up(in, &bad, row, column)   If that is not 0, one work-item must first find so
//                                many row numbers for all that share the row. They are kept where
//                                `in.found` points, in local memory.
//   looking_at(in, i)            the inputs for the i-th row that is kept so

// As EACH, but for any count.
#define EACH_OF(v, count) _Pragma("unroll") for (int v = 0; v < (count); v++)

// Reporting at once would be a branch, which keeps later loads from starting early.
typedef struct {
    i64 id, limit;
} BadId;

INLINE i64 checked_id(BadId* bad, i64 id, i64 limit) {
    bool inside = (u64)id < (u64)limit;
    bad->id = inside ? bad->id : id;
    bad->limit = inside ? bad->limit : limit;
    return inside ? id : 0;
}

INLINE void report_bad(GLOBAL i64* status, BadId bad) {
    if (bad.limit) report_id(status, bad.id, bad.limit);
}
